package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
)

// smallestPage is the spacing of the zeros in a pattern. The C tools' -c looks for a zero at the
// start of each page, and every page size is a multiple of this.
const smallestPage = 4096

// fillPattern makes message differ from round to round and from place to place.
func fillPattern(message []byte, round int) {
	var source rand.PCG
	source.Seed(uint64(round), uint64(len(message)))
	rest := message
	for ; len(rest) >= 8; rest = rest[8:] {
		binary.LittleEndian.PutUint64(rest, source.Uint64())
	}
	for i := range rest {
		rest[i] = byte(source.Uint64())
	}
	markPages(message, 0)
}

func markPages(message []byte, mark byte) {
	for i := 0; i < len(message); i += smallestPage {
		message[i] = mark
	}
}

// compareEcho says where an echo differs from what was sent, which has the same length.
func compareEcho(echo, sent []byte) error {
	if bytes.Equal(echo, sent) {
		return nil
	}
	first, wrong := 0, 0
	for i := len(sent) - 1; i >= 0; i-- {
		if echo[i] != sent[i] {
			first, wrong = i, wrong+1
		}
	}
	return fmt.Errorf("the echo differs at byte %d, which is 0x%02x and was sent as 0x%02x (%d of %d bytes differ)",
		first, echo[first], sent[first], wrong, len(sent))
}

// checkPages is all that a server can check, since a C client sends no more of a pattern than this.
func checkPages(message []byte) error {
	for i, page := 0, os.Getpagesize(); i < len(message); i += page {
		if message[i] != 0 {
			return fmt.Errorf("invalid data in page %d: byte %d is 0x%02x, not zero; does the client run with -c too?", i/page, i, message[i])
		}
	}
	return nil
}
