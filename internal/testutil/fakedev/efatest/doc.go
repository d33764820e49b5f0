// Package efatest is an EFA adapter for tests on Linux. It adds to package fakedev an engine that
// carries out requests in loopback, moves their data, and completes them out of order.
//
// It is for race, fuzz and fault tests on the host, and for models and orders of completion that the
// guest's adapter lacks. The real driver in the test guest shows how an EFA behaves.
package efatest
