package ucma

import (
	"runtime"
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

const nodePath = "/dev/infiniband/rdma_cm"

type file struct {
	*sys.EventFile
	fd int
	// thread opened the file, and writes every command to it.
	thread thread
}

func openFile(t thread) (*file, error) {
	f := &file{thread: t}
	err := t.run(func() (err error) {
		f.fd, err = openNode()
		return err
	})
	if err != nil {
		return nil, err
	}
	if f.EventFile, err = sys.NewEventFile(f.fd, nodePath); err != nil {
		return nil, err
	}
	return f, nil
}

// brief reports whether a command only allocates or copies. It then waits for no device, peer or
// work queue, and for no lock that is held across such a wait except its own ID's, which ID.busy
// has made sure is free. So it can keep its processor, and needs no turn at a Limiter.
func brief(op uint32) bool {
	switch op {
	case abi.RDMA_USER_CM_CMD_CREATE_ID, abi.RDMA_USER_CM_CMD_GET_EVENT, abi.RDMA_USER_CM_CMD_QUERY, abi.RDMA_USER_CM_CMD_INIT_QP_ATTR:
		return true
	}
	return false
}

// scratch holds a copy of a command and of what it points to, so that the kernel never sees the
// address of a stack, which may move.
type scratch struct {
	command, buf []byte
	pin          runtime.Pinner
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// send writes one command. If pointer is not nil, it is the field of body that is to point at buf,
// which the kernel may read or fill in.
func (f *file) send(op uint32, body []byte, pointer *uint64, buf []byte) (err error) {
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	if pointer != nil {
		s.buf = append(s.buf[:0], buf...)
		s.pin.Pin(&s.buf[0])
		defer s.pin.Unpin()
		*pointer = sys.Address(s.buf)
	}
	header := abi.UCMCmdHdr{Cmd: op, In: uint16(len(body)), Out: uint16(len(buf))}
	s.command = append(append(s.command[:0], abi.Bytes(&header)...), body...)
	if f.thread == nil {
		err = write(f.fd, op, s.command) // This spares the closure.
	} else {
		err = f.thread.run(func() error { return write(f.fd, op, s.command) })
	}
	copy(buf, s.buf)
	return err
}

func (f *file) nextEvent(raw *abi.UCMEventResp) error {
	var cmd abi.UCMGetEvent
	return f.send(abi.RDMA_USER_CM_CMD_GET_EVENT, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(raw))
}
