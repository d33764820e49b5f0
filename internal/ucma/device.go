package ucma

import (
	"errors"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs"
)

// An adapter that has had a fatal error stays registered until its driver recovers it, which may be
// never. The kernel tells only those who have it open, and the connection manager says nothing.

// following is the IDs that follow one device. The table's lock guards it.
type following struct {
	ids map[*ID]bool
	// none is closed when the last has gone.
	none chan struct{}
}

var followed = map[*uverbs.Device]following{}

// Follow makes the ID end as on a removal once an open device has ended so. Call it at most once,
// and before Close. All of a device's followers share one goroutine.
func (id *ID) Follow(dev *uverbs.Device) {
	table.Lock()
	defer table.Unlock()
	f, ok := followed[dev]
	if !ok {
		f = following{map[*ID]bool{}, make(chan struct{})}
		followed[dev] = f
		go f.await(dev)
	}
	f.ids[id], id.device = true, dev
	id.loseIfRemoved() // The goroutine may have been and gone.
}

// unfollow needs the table's lock.
func (id *ID) unfollow() {
	if f, ok := followed[id.device]; ok {
		if delete(f.ids, id); len(f.ids) == 0 {
			delete(followed, id.device)
			close(f.none)
		}
	}
}

func (f following) await(dev *uverbs.Device) {
	select {
	case <-f.none:
	case <-dev.Done():
		table.Lock()
		defer table.Unlock()
		for id := range f.ids {
			id.loseIfRemoved()
		}
	}
}

func (id *ID) loseIfRemoved() {
	if cause := id.device.Err(); errors.Is(cause, uverbs.ErrRemoved) {
		id.Lose(cause)
	}
}

// Lose gives the ID the event of its device's removal, with a cause that matches uverbs.ErrRemoved.
func (id *ID) Lose(cause error) {
	id.push(Event{Type: abi.RDMA_CM_EVENT_DEVICE_REMOVAL, Cause: cause})
}
