package rsocket

// Answered reports whether the peer has acknowledged a send since the last data. On a connection
// that is otherwise idle, that is a probe.
func (c *Conn) Answered() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sends.delivered > max(c.sends.lastData, 1)
}

// ListDevices lets a test supply the list of devices.
var ListDevices = &listDevices
