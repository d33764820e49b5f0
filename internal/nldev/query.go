package nldev

// List lists the devices, on a connection of its own.
func List() ([]Device, error) {
	conn, err := Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Devices()
}

// QueryPort describes one port of a device, on a connection of its own.
func QueryPort(device uint32, port int) (Port, error) {
	conn, err := Dial()
	if err != nil {
		return Port{}, err
	}
	defer conn.Close()
	return conn.Port(device, port)
}
