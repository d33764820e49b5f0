//go:build !linux

package rdmatest

func countKernelObjects(Holdings) error { return nil }
