// Package link tests the library and the commands between two guests, one on each supported kernel,
// over a link that loses, delays, repeats and reorders frames, or falls silent.
//
// The test runs on the host, and boots the guests once. In each, the test binary runs again as an
// agent that carries out jobs. A scenario is a server's job, a client's job and a fault. It has a
// lane, a pair of addresses of its own, so that many run at once and each meets only its own fault.
package link
