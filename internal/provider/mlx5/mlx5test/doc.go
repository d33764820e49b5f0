// Package mlx5test is an mlx5 adapter in software, for tests on Linux. It carries out the requests
// that the provider writes, in loopback, and moves real data.
//
// It is written from the same reading of the formats as the provider, so it shows that programs work
// through the provider, and not that an adapter would agree.
package mlx5test
