package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
)

const maxLineSize = 4096

// A source is one of the preload files.
type source struct {
	name    string
	r       io.Reader
	maxSize int64
}

var byteOrderMark = []byte("\ufeff")

// eachLine calls parse with each line that is not blank or a comment, trimmed,
// and puts the file and the line's number before any error. It refuses a file
// above maxSize, and a line above maxLineSize.
func (s source) eachLine(ctx context.Context, parse func(line []byte, number int) error) error {
	limited := &io.LimitedReader{R: s.r, N: s.maxSize + 1}
	scanner := bufio.NewScanner(limited)
	scanner.Buffer(make([]byte, 64<<10), 0)
	tooLong := fmt.Errorf("the line is longer than %d bytes", maxLineSize)
	number := 1
	for ; scanner.Scan(); number++ {
		// A mark can start any line, where files have been joined.
		line := bytes.TrimSpace(bytes.TrimPrefix(scanner.Bytes(), byteOrderMark))
		var err error
		switch {
		case number%4096 == 0 && ctx.Err() != nil:
			return ctx.Err()
		case limited.N == 0:
			return errFileTooLarge(s.name, s.maxSize)
		case bytes.IndexByte(line, 0) >= 0:
			err = errors.New("the line has a NUL byte: save the file as UTF-8 text")
		case bytes.IndexByte(line, '\r') >= 0:
			err = errors.New("the line has a carriage return within it: end lines with LF or CRLF")
		case len(line) > maxLineSize:
			err = tooLong
		case len(line) > 0 && line[0] != '#':
			err = parse(line, number)
		}
		if err != nil {
			return fmt.Errorf("%s:%d: %w", s.name, number, err)
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("%s:%d: %w", s.name, number, tooLong)
	}
	return scanner.Err()
}

func errFileTooLarge(name string, maxSize int64) error {
	return fmt.Errorf("%s: the file is larger than %d bytes", name, maxSize)
}

// uncomment drops a comment from the end of a line.
func uncomment(line []byte) []byte {
	line, _, _ = bytes.Cut(line, []byte("#"))
	return line
}
