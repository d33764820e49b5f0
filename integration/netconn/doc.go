// Package netconn tests package rsocket under x/net's nettest and under gRPC. It is a module of its
// own, so that the library does not depend on them.
package netconn
