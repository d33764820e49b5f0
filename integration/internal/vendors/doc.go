// Package vendors runs libmlx5 and libefa, in a child process, on the same fake kernel that the
// providers run on. Its tests compare the providers with those libraries, and make bench times the
// two side by side.
//
// The C library runs a scenario that is generated from a seed. It has its default settings, except
// that libmlx5 does not stall its polls. The provider then runs the same steps through the public API,
// on another copy of the fake. Apart from the list in differences_test.go, each step must give the same:
//
//   - commands, with all their inputs and the room for their outputs, but with addresses, event files and
//     user handles masked;
//   - bytes in every WQE, which on mlx5 must also be intact when the request completes;
//   - stores to the adapter, in place, width, bytes and order (the C library is single-stepped);
//   - doorbell records, at each store and after each call;
//   - completions, granted sizes, and number of requests that fitted;
//   - bytes in the receives' buffers, after mlx5 has scattered messages to their CQEs.
//
// Each scenario is run a second time through the calls that post one request, such as SendOne, and
// one puts a thousand requests through each of their fast paths.
//
// The test fails unless the scenarios reach every case on a list. The list has every operation on every
// transport, each number of SGEs, inline data on both sides of each 16-byte edge, full and wrapping
// queues, counters that pass 65,535, SRQs, windows, resizing, each error code, and reuse after a reset.
// Another test flips each bit of some sample WQEs, and the comparison must notice every flip.
//
// These are not compared:
//
//   - mappings, which the real drivers check;
//   - an EFA read or write with no SGL, where the provider names an empty piece of a page as libfabric does;
//   - the stores to EFA's send ring in the run past 65,535, although its WQEs and doorbells are compared;
//   - mlx5's 24-bit CQ counter when it wraps, pages larger than 4 KiB, and multicast;
//   - the doorbell record while a CQ that holds entries is being resized;
//   - a reset with completions in the CQ, a reset on EFA with requests outstanding, and a CQE that names
//     no request.
//
// The comparison cannot show that an mlx5 receive is written before its doorbell record, because no store
// to the adapter comes between them. It also takes the width of the provider's stores on trust.
package vendors
