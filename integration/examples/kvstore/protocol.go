package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A client sends one request, and waits for the reply before it sends another.
//
//	get     The reply says where the value lies, and the client reads it. The server leaves those
//	        bytes alone until that client's next request, even if the key is replaced or deleted.
//	put     The request says where the value lies. The server reads it, and then replies.
//	delete  The reply says whether the key was there.
//
// A client that does anything else is disconnected.
const (
	maxKey   = 200
	maxValue = 16 << 10

	headerSize = 17
	// maxRequest is less than the smallest MTU, so every request is one packet. A client that dies
	// while sending therefore cannot leave one of the shared receives half filled.
	maxRequest = headerSize + maxKey
)

// A code says what a request asks, or what a reply answers.
type code uint8

const (
	codeGet code = iota + 1
	codePut
	codeDelete

	codeOK
	codeNotFound
	codeFull
)

// A header is a whole reply, or the start of a request, whose rest is the key.
type header struct {
	Code   code
	Length uint32      // of the value
	Value  work.Remote // where the other side can read it
}

var (
	errNotFound = errors.New("no such key")
	errFull     = errors.New("the store is full")
	errProtocol = errors.New("the peer broke the protocol")
)

func encode(h header, key string) []byte {
	b, _ := binary.Append(nil, binary.BigEndian, h) // It fails only for a type of no fixed size.
	return append(b, key...)
}

// decode refuses a message above maxRequest, and one that names a value above maxValue.
func decode(message []byte) (h header, key string, err error) {
	n, err := binary.Decode(message, binary.BigEndian, &h)
	switch {
	case len(message) > maxRequest:
		return h, "", fmt.Errorf("%w: a message of %d bytes, and the limit is %d", errProtocol, len(message), maxRequest)
	case err != nil:
		return h, "", fmt.Errorf("%w: a message of only %d bytes", errProtocol, len(message))
	case h.Length > maxValue:
		return h, "", fmt.Errorf("%w: a value of %d bytes, and the limit is %d", errProtocol, h.Length, maxValue)
	}
	return h, string(message[n:]), nil
}

// await takes the result of posting one request, and waits for the request. Nothing else may use the
// QP's send CQ. After an error the request may still be under way, so its memory is not free until
// the QP has been closed.
func await(ctx context.Context, qp *uverbs.QP, postErr error) error {
	if postErr != nil {
		return postErr
	}
	_, err := next(ctx, qp.Config().SendCQ)
	return err
}

// next waits for one completion, and makes a failed one an error.
func next(ctx context.Context, cq *uverbs.CQ) (work.Completion, error) {
	var done [1]work.Completion
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		return done[0], err
	}
	return done[0], done[0].Err()
}

// read copies a value from the peer's memory into ours, with no help from the peer's program.
func read(ctx context.Context, qp *uverbs.QP, to work.SGE, from work.Remote) error {
	if to.Length == 0 {
		return nil
	}
	return await(ctx, qp, qp.ReadOne(0, to, from, 0))
}
