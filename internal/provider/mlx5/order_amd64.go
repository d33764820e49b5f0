//go:build !race

package mlx5

// On amd64 the processor keeps stores in order, and loads ahead of whatever follows them, and so does
// Go's compiler. So these need no instruction, and an atomic store would cost a locked one.

func toDevice()   {}
func fromDevice() {}

func (c *counter) publish(value uint32) { c.value = value }
