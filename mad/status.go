package mad

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
)

// The errors that are not a peer's [Status].
var (
	// ErrTimeout means that no response came. It matches syscall.ETIMEDOUT, as
	// a timeout in package rdmacm does.
	ErrTimeout = errs.Explain(syscall.ETIMEDOUT, "no response")
	// ErrTooLarge means that a message is over [Size], or over
	// [MaxMessageSize] in a class with RMPP.
	ErrTooLarge = errors.New("message too large")
	// ErrNoSubnetManager means that the port has no subnet manager to ask.
	ErrNoSubnetManager = errors.New("no subnet manager")
)

// A Status is a response's status field. Any but zero is an error, and
// errors.Is matches it against each constant that it includes. The top byte
// is a code of the class's own.
type Status uint16

// The statuses common to all classes.
const (
	StatusBusy                 Status = 0x0001
	StatusRedirect             Status = 0x0002
	StatusBadVersion           Status = 0x0004
	StatusUnsupportedMethod    Status = 0x0008
	StatusUnsupportedAttribute Status = 0x000c
	StatusInvalidValue         Status = 0x001c
)

// statusParts are the independent fields of a Status.
var statusParts = [...]Status{StatusBusy, StatusRedirect, 0x001c, 0xff00}

var statusTexts = map[Status]string{
	StatusBusy:                 "busy",
	StatusRedirect:             "redirection required",
	StatusBadVersion:           "unsupported class or version",
	StatusUnsupportedMethod:    "unsupported method",
	StatusUnsupportedAttribute: "unsupported method for this attribute",
	StatusInvalidValue:         "invalid value in the attribute or its modifier",
}

func (s Status) Error() string {
	var texts []string
	for _, part := range statusParts {
		if text, ok := statusTexts[s&part]; ok {
			texts = append(texts, text)
		}
	}
	if len(texts) == 0 {
		return fmt.Sprintf("status 0x%04x", uint16(s))
	}
	return fmt.Sprintf("%s (status 0x%04x)", strings.Join(texts, ", "), uint16(s))
}

// Is reports whether target is a Status that s includes.
func (s Status) Is(target error) bool {
	t, _ := target.(Status)
	var mask Status
	for _, part := range statusParts {
		if t&part != 0 {
			mask |= part
		}
	}
	return t != 0 && s&mask == t
}
