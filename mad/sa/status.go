package sa

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/mad"
)

// The administrator's own statuses, for errors.Is.
const (
	StatusNoResources            mad.Status = 1 << 8
	StatusInvalidRequest         mad.Status = 2 << 8
	StatusNoRecords              mad.Status = 3 << 8
	StatusTooManyRecords         mad.Status = 4 << 8
	StatusInvalidGID             mad.Status = 5 << 8
	StatusInsufficientComponents mad.Status = 6 << 8
	StatusDenied                 mad.Status = 7 << 8
)

var statusTexts = map[mad.Status]string{
	StatusNoResources:            "the subnet administrator is out of resources",
	StatusInvalidRequest:         "the query is invalid",
	StatusNoRecords:              "no record matches",
	StatusTooManyRecords:         "more than one record matches",
	StatusInvalidGID:             "a GID is invalid or unknown",
	StatusInsufficientComponents: "the query sets too few components",
	StatusDenied:                 "the query was denied",
}

// explain adds the meaning of the class's own status, if err has one.
func explain(err error) error {
	status, _ := errors.AsType[mad.Status](err)
	if text, ok := statusTexts[status&0xff00]; ok {
		return fmt.Errorf("%s: %w", text, err)
	}
	return err
}
