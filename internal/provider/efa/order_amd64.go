//go:build !race

package efa

// On amd64 the processor keeps stores in order, and loads ahead of whatever follows them, and so does
// Go's compiler. So these need no instruction, and an atomic store would cost a locked one.

func fromDevice() {}

func (c *counter) publish(value uint64) { c.value = value }
