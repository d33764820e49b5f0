package rsocket

import (
	"cmp"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// Config tunes one end of a connection. The zero value suits most, and the two ends need not agree.
type Config struct {
	// SendBuffer and RecvBuffer are the pinned memory for each direction, in bytes: a multiple of
	// 4 KiB up to 256 MiB, and 128 KiB if zero. The peer's writes block once RecvBuffer is full.
	SendBuffer, RecvBuffer int
	// SendDepth and RecvDepth are how many messages may be on their way in each direction, from 4
	// to 16,000. They are 120 and 240 if zero. A write takes at least one message.
	SendDepth, RecvDepth int

	// HandshakeTimeout bounds the making of a connection. It is 30 s if zero.
	HandshakeTimeout time.Duration
	// KeepAlive is how often the connection is checked. If nothing has been heard from the peer
	// since the last check, it is probed. It is 15 s if zero, and uverbs.None means never.
	// On iWARP a C peer cannot be probed, and only TCP's time limit shows that it has gone.
	KeepAlive time.Duration
	// KeepAliveTimeout is how long a probe may go unanswered before the connection ends, 30 s if
	// zero. The device may give up sooner.
	KeepAliveTimeout time.Duration
	// Linger is the longest that Close waits for the peer to receive what was written. If some
	// may be lost, its error matches syscall.ETIMEDOUT. If Linger is zero, Close waits for half a
	// second at most and then returns nil, and delivery goes on for 10 s if the process does.
	Linger time.Duration
	// Spin is how long a Read or a Write polls before it parks, trading CPU for latency.
	Spin time.Duration
}

const (
	bufferUnit    = 4 << 10
	defaultBuffer = 128 << 10
	maxBuffer     = 256 << 20
	// With the room for control messages, the default queues just fit rings of 128 and 256.
	defaultSendDepth = 120
	defaultRecvDepth = 240
	minDepth         = 4
	maxDepth         = 16000
)

// resolve checks the config, and returns it with its defaults filled in.
func (c Config) resolve() (Config, error) {
	err := cmp.Or(
		resolveBuffer("SendBuffer", &c.SendBuffer),
		resolveBuffer("RecvBuffer", &c.RecvBuffer),
		resolveDepth("SendDepth", &c.SendDepth, defaultSendDepth),
		resolveDepth("RecvDepth", &c.RecvDepth, defaultRecvDepth),
		resolveTime("HandshakeTimeout", &c.HandshakeTimeout, 30*time.Second),
		resolveTime("KeepAliveTimeout", &c.KeepAliveTimeout, 30*time.Second),
		resolveTime("Linger", &c.Linger, 0),
		resolveTime("Spin", &c.Spin, 0),
	)
	if err == nil && c.KeepAlive != uverbs.None {
		err = resolveTime("KeepAlive", &c.KeepAlive, 15*time.Second)
	}
	return c, err
}

func resolveBuffer(field string, size *int) error {
	switch *size = cmp.Or(*size, defaultBuffer); {
	case *size > maxBuffer:
		return &uverbs.LimitError{Field: field, Value: *size, Limit: maxBuffer}
	case *size < 0 || *size%bufferUnit != 0:
		return invalid("%s is %d, and must be a positive multiple of %d", field, *size, bufferUnit)
	}
	return nil
}

func resolveDepth(field string, depth *int, usual int) error {
	switch *depth = cmp.Or(*depth, usual); {
	case *depth > maxDepth:
		return &uverbs.LimitError{Field: field, Value: *depth, Limit: maxDepth}
	case *depth < minDepth:
		return invalid("%s is %d, and must be at least %d", field, *depth, minDepth)
	}
	return nil
}

func resolveTime(field string, d *time.Duration, usual time.Duration) error {
	if *d = cmp.Or(*d, usual); *d < 0 {
		return invalid("%s is %v, and must not be negative", field, *d)
	}
	return nil
}
