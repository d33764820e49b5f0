// Package mlx5test is an mlx5 adapter in software, on InfiniBand, for race and fuzz tests on the host. It
// carries out the requests that the provider writes, in loopback, and moves real data.
//
// It proves nothing of how an adapter behaves. The real driver in the test guest is for that.
package mlx5test
