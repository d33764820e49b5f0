package main

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// FuzzDecode checks that exactly the messages within the limits decode, and that they encode to the same bytes.
func FuzzDecode(f *testing.F) {
	f.Add(encode(header{Code: codePut, Length: maxValue}, strings.Repeat("k", maxKey)))
	f.Add(encode(header{Code: codePut, Length: maxValue + 1}, ""))
	f.Add(encode(header{Code: codeGet}, strings.Repeat("k", maxKey+1)))
	f.Add(make([]byte, headerSize-1))
	f.Fuzz(func(t *testing.T, message []byte) {
		h, key, err := decode(message)
		rdmatest.CheckRefusal(t, err)
		switch valid := len(message) >= headerSize && len(message) <= maxRequest && h.Length <= maxValue; {
		case !valid && !errors.Is(err, errProtocol):
			t.Errorf("%d bytes gave %+v and %v", len(message), h, err)
		case valid && (err != nil || !bytes.Equal(encode(h, key), message)):
			t.Errorf("got %+v, %q and %v", h, key, err)
		}
	})
}
