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

// A mode says how a command is run.
type mode uint8

const (
	// quick marks a command that waits for no device, peer or work queue, and for no lock that is held
	// across such a wait, except its own ID's, which ID.busy has made sure is free. The goroutine keeps
	// its processor. Other commands wait for a place in a Limiter.
	quick mode = 1 << iota
	// waitsForTCP marks a command that may block for long, and so takes no place in the Limiter.
	waitsForTCP
	// transmits marks a command that sends a message to the peer. See New.
	transmits
)

// scratch holds a copy of a command and of what it points to, so that the kernel never sees the
// address of a stack, which may move. buf is pinned.
type scratch struct{ command, buf []byte }

var scratches = sync.Pool{New: func() any {
	const largestResponse = 512
	s, pin := &scratch{buf: make([]byte, largestResponse)}, new(runtime.Pinner)
	pin.Pin(&s.buf[0])
	runtime.AddCleanup(s, (*runtime.Pinner).Unpin, pin)
	return s
}}

// send writes one command. If pointer is not nil, it is the field of body that is to point at buf,
// which the kernel may read or fill in.
func (f *file) send(op uint32, how mode, body []byte, pointer *uint64, buf []byte) (err error) {
	s := scratches.Get().(*scratch)
	if pointer != nil {
		copy(s.buf[:len(buf)], buf)
		*pointer = sys.Address(s.buf)
	}
	header := abi.UCMCmdHdr{Cmd: op, In: uint16(len(body)), Out: uint16(len(buf))}
	s.command = append(append(s.command[:0], abi.Bytes(&header)...), body...)
	if f.thread == nil {
		err = write(f.fd, how, s.command) // This saves allocating the closure.
	} else {
		err = f.thread.run(func() error { return write(f.fd, how, s.command) })
	}
	copy(buf, s.buf)
	scratches.Put(s)
	return err
}

func (f *file) nextEvent(raw *abi.UCMEventResp) error {
	var cmd abi.UCMGetEvent
	return f.send(abi.RDMA_USER_CM_CMD_GET_EVENT, quick, abi.Bytes(&cmd), &cmd.Response, abi.Bytes(raw))
}
