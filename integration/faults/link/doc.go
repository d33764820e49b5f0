// Package link tests the library and the commands between two Soft-RoCE guests, over a link that
// loses, delays, repeats and reorders frames, or goes silent. Both guests run the first kernel under
// test, except in a soak, which joins 6.12 to 6.1.
//
// The test runs on the host, and boots the guests once. In each guest the test binary runs again, as
// an agent that carries out jobs. A scenario is a server's job, a client's job and a fault. Each
// scenario has its own pair of addresses, so that many run at once and each meets only its own fault.
//
// The scenarios require these outcomes:
//
//   - On a healthy link, ibpingpong, ibrping and a stream work from Go to Go, Go to C and C to Go, with
//     the server in either guest. So do RC's sends, writes, reads and atomics.
//   - With 5% loss, 10% reordering, 10% duplication or 40 ms of delay, or a mixture of them, everything
//     succeeds in order and each atomic takes effect once. Reads and atomics have their own QP, retries
//     may be unlimited, and ARP is left alone. The commands and the C peers meet only the mixture.
//   - Everything survives 1 s of silence. Streams and the commands survive 6 s.
//   - If one handshake message, disconnection or last acknowledgement is lost, both sides succeed. The
//     exception is an ibv_rc_pingpong client, which exits before it can repeat its last acknowledgement.
//   - If the link goes silent for good, each side that waits for the other fails with the true cause, and
//     the library then works again on the same device. Only a soak waits out the default time limits.
//   - If an interface goes down, both sides fail, and the side that lost its link says so.
//   - If one guest loses power, the other fails with the true cause without spinning, and works with
//     the rebooted guest.
//
// Every byte is checked, except that an ibv_rc_pingpong client sets only the first byte of each page.
package link
