// Package grpc shows gRPC over package rsocket. It is apart from the other tests so that gRPC need
// not be compiled for the race detector.
package grpc
