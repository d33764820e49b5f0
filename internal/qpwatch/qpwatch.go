// Package qpwatch lets package rdmacm learn from package uverbs that a connected QP has stopped.
package qpwatch

// A Watch follows an RC QP until that is halted, reset or closed.
type Watch interface {
	// Err says why the QP has stopped, as far as is known. It matches uverbs.ErrClosed if the program
	// stopped it, the device's error if that has ended, and work.Flushed if the device gave no reason.
	Err() error
	// Check is Err, but first asks the device if the QP may have failed unnoticed.
	Check() error
	// Halt ends the watch, and moves the QP to the error state unless it has been reset since.
	Halt()
}

// Start watches a *uverbs.QP. Once that has stopped, it calls stopped on another goroutine, perhaps
// more than once. Package uverbs sets it.
var Start func(qp any, stopped func()) Watch
