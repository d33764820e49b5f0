// Package command holds the uverbs commands that all drivers share. A provider adds its
// driver's own data to them.
package command

import (
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Driver is a provider's part of a command.
type Driver struct {
	In, Out []byte
	// Attrs are the driver's private attributes. Only native methods can carry them.
	Attrs []sys.Attr
	// Brief promises that the command is short and waits for no firmware: see sys.Device.CallLists.
	Brief bool
}

func call(dev *sys.Device, m sys.Method, drv Driver, core ...sys.Attr) error {
	return dev.CallLists(m, drv.Brief, core, []sys.Attr{sys.In(abi.UVERBS_ATTR_UHW_IN, drv.In), sys.Out(abi.UVERBS_ATTR_UHW_OUT, drv.Out)}, drv.Attrs)
}

func deviceMethod(id uint16) sys.Method { return sys.Method{Object: abi.UVERBS_OBJECT_DEVICE, ID: id} }

// GetContext makes an open node usable, and returns its number of completion vectors.
func GetContext(dev *sys.Device, drv Driver) (vectors uint32, err error) {
	err = call(dev, deviceMethod(abi.UVERBS_METHOD_GET_CONTEXT), drv,
		sys.Out(abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, abi.Bytes(&vectors)))
	return vectors, err
}

// NewAsyncFile returns the file of asynchronous events. It must precede every other object.
// A wait on it also returns at each [sys.TickInterval].
func NewAsyncFile(dev *sys.Device) (*sys.EventFile, error) {
	var fd sys.Handle
	err := dev.Call(sys.Method{Object: abi.UVERBS_OBJECT_ASYNC_EVENT, ID: abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC},
		sys.New(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, &fd))
	if err != nil {
		return nil, err
	}
	file, err := sys.NewEventFile(int(fd), "device events")
	if err != nil {
		return nil, err
	}
	if err = file.StartTicks(); err != nil {
		_ = file.Close() // Nothing has used it.
	}
	return file, err
}

// QueryDevice returns the device's limits.
func QueryDevice(dev *sys.Device, drv Driver) (resp abi.ExQueryDeviceResp, err error) {
	var cmd abi.ExQueryDevice
	err = dev.Invoke(abi.IB_USER_VERBS_CMD_FLAG_EXTENDED|abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE,
		abi.Bytes(&cmd), abi.Bytes(&resp), drv.In, drv.Out)
	return resp, err
}

// QueryPort returns a port's present state.
func QueryPort(dev *sys.Device, port uint8) (resp abi.QueryPortRespEx, err error) {
	err = dev.Call(deviceMethod(abi.UVERBS_METHOD_QUERY_PORT),
		sys.Value(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, uint64(port)),
		sys.Out(abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.Bytes(&resp)))
	return resp, err
}

// QueryGID returns one entry of a port's GID table, or sys.ENODATA if it is empty.
func QueryGID(dev *sys.Device, port uint8, index uint32) (entry abi.GIDEntry, err error) {
	err = dev.Call(deviceMethod(abi.UVERBS_METHOD_QUERY_GID_ENTRY),
		sys.Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_PORT, uint64(port)),
		sys.Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX, uint64(index)),
		sys.Value(abi.UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS, 0),
		sys.Out(abi.UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, abi.Bytes(&entry)))
	return entry, err
}

// QueryGIDs returns the entries in use of every port's GID table.
func QueryGIDs(dev *sys.Device) ([]abi.GIDEntry, error) {
	const usual = 16
	entries, err := queryGIDs(dev, usual)
	if errors.Is(err, syscall.EINVAL) { // They do not fit (rdma_query_gid_table).
		return queryGIDs(dev, math.MaxUint16/len(abi.Bytes(&abi.GIDEntry{})))
	}
	return entries, err
}

func queryGIDs(dev *sys.Device, room int) ([]abi.GIDEntry, error) {
	size := len(abi.Bytes(&abi.GIDEntry{}))
	buf := make([]byte, room*size)
	var count uint64
	err := dev.Call(deviceMethod(abi.UVERBS_METHOD_QUERY_GID_TABLE),
		sys.Value(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, uint64(size)),
		sys.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, buf),
		sys.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, abi.Bytes(&count)))
	if err != nil {
		return nil, err
	}
	if count > uint64(room) {
		return nil, fmt.Errorf("the kernel reported %d GIDs in room for %d", count, room)
	}
	entries := make([]abi.GIDEntry, count)
	for i := range entries {
		copy(abi.Bytes(&entries[i]), buf[i*size:])
	}
	return entries, nil
}
