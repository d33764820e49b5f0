package guest

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

// A Link is an Ethernet cable between two guests, which run at the same time
// with the same [Config.Link] and a different [Config.Node]. It leads nowhere
// else. The zero value is a cable that loses nothing. It must not be copied after first use.
//
// Neither program starts until the other guest has booted too, or has failed
// to. Once a guest has ended, another may take its node, as if that machine had
// restarted. Cancelling a guest's context is like cutting its power.
type Link struct {
	// Carry, if not nil, decides what becomes of each frame, and may keep it.
	// The frame reaches the other guest each time that deliver is called: at
	// once, later from any goroutine, several times, or never. Calls for one node
	// come in order, and may overlap with those for the other.
	Carry func(fromNode int, frame []byte, deliver func())

	mu    sync.Mutex
	nodes [2]struct {
		plug *plug
		// booted stays set once a guest has come up or given up.
		booted bool
	}
}

// A plug is the host's end of a guest's network card.
type plug struct {
	link *Link
	node int
	conn net.Conn
	// card is QEMU's end of conn. On it, each frame follows its length.
	card  *os.File
	inbox chan []byte
	tasks sync.WaitGroup
	// started is set once the guest has been told to start its program.
	started bool
}

const (
	// queuedFrames is how many frames may wait for a guest. More are dropped, as by a switch.
	queuedFrames = 8192
	lengthSize   = 4
)

// plugIn takes a node until unplug is called.
func (l *Link) plugIn(node int) (*plug, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.nodes[node-1].plug != nil {
		return nil, fmt.Errorf("another guest is node %d of the Link; give one of them Node %d", node, 3-node)
	}
	ours, card, err := pci.SocketPair()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	p := &plug{link: l, node: node, card: card, inbox: make(chan []byte, queuedFrames)}
	if p.conn, err = net.FileConn(ours); err != nil {
		_ = p.card.Close() // Nothing has used it.
		return nil, err
	}
	l.nodes[node-1].plug = p
	p.tasks.Go(p.transmit)
	p.tasks.Go(func() {
		for packet := range p.inbox {
			_, _ = p.conn.Write(packet) // A guest that has gone loses its frames.
		}
	})
	return p, nil
}

func (p *plug) unplug() {
	p.link.mu.Lock()
	p.link.nodes[p.node-1].plug = nil
	close(p.inbox)
	p.link.mu.Unlock()
	// The frames that the guest sent last are still passed on, and then the reader sees EOF.
	_ = p.card.Close()
	p.tasks.Wait()
	_ = p.conn.Close()
}

// transmit passes on the guest's frames until there can be no more.
func (p *plug) transmit() {
	for in := bufio.NewReaderSize(p.conn, 1<<16); ; {
		length, err := in.Peek(lengthSize)
		if err != nil {
			return
		}
		packet := make([]byte, lengthSize+binary.BigEndian.Uint32(length))
		if _, err := io.ReadFull(in, packet); err != nil {
			return
		}
		deliver := func() { p.link.deliver(3-p.node, packet) }
		if p.link.Carry == nil {
			deliver()
		} else {
			p.link.Carry(p.node, packet[lengthSize:], deliver)
		}
	}
}

func (l *Link) deliver(node int, packet []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p := l.nodes[node-1].plug; p != nil {
		select {
		case p.inbox <- packet:
		default:
		}
	}
}

// arrive records that a node has booted or failed to, and reports whether both nodes have.
func (l *Link) arrive(node int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.nodes[node-1].booted = true
	return l.nodes[2-node].booted
}

// startWhenReady answers init.sh, which waits once it has booted.
func (p *plug) startWhenReady(job string) error {
	if p == nil || p.started || !exists(filepath.Join(job, "booted")) || !p.link.arrive(p.node) {
		return nil
	}
	p.started = true
	return os.WriteFile(filepath.Join(job, "start"), nil, 0o600)
}

// qemuArgs describes the card, whose socket is QEMU's first extra file.
func (p *plug) qemuArgs() []string {
	return []string{
		"-netdev", "socket,id=link,fd=3",
		"-device", fmt.Sprintf("virtio-net-pci,netdev=link,romfile=,rx_queue_size=1024,mac=02:00:00:00:00:%02x", p.node),
	}
}
