// Package efatest is an EFA adapter for tests on Linux. It adds to package fakedev an engine that
// carries out requests in loopback, moves their data, and completes them out of order.
//
// It shares no declaration with the provider. It does what the kernel's headers and the vendor's
// manuals say that an adapter does, which has not been checked against one.
package efatest
