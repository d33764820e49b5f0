package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

// queryTimeout bounds a query's retries, and its wait behind others.
const queryTimeout = 10 * time.Second

// An administrator is one port's client of its subnet administrator. It opens the
// port at the first query, and again after the port has failed.
type administrator struct {
	open func() (*sa.Client, error)
	log  *slog.Logger

	mu      sync.Mutex
	client  *sa.Client
	closed  bool
	failing bool
}

func (a *administrator) path(q query) (mad.PathRecord, error) {
	var path mad.PathRecord
	client, err := a.connect()
	if err == nil {
		ctx, cancel := context.WithTimeout(context.Background(), queryTimeout)
		defer cancel()
		path, err = client.Path(ctx, q.record, q.mask)
	}
	a.recordResult(client, err)
	return path, err
}

func (a *administrator) connect() (client *sa.Client, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.closed:
		return nil, os.ErrClosed
	case a.client == nil:
		a.client, err = a.open()
	}
	return a.client, err
}

// recordResult logs the start and the end of an outage, and drops a broken client.
func (a *administrator) recordResult(client *sa.Client, err error) {
	_, refused := errors.AsType[mad.Status](err)
	failing := err != nil && !refused
	timedOut := errors.Is(err, mad.ErrTimeout) || errors.Is(err, context.DeadlineExceeded)

	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.closed || client != a.client:
		return
	case failing && !a.failing:
		a.log.Warn("cannot reach the subnet administrator", "error", err)
	case !failing && a.failing:
		a.log.Info("the subnet administrator answers again")
	}
	if a.failing = failing; failing && !timedOut {
		a.disconnect()
	}
}

func (a *administrator) disconnect() {
	if a.client == nil {
		return
	}
	if err := a.client.Close(); err != nil {
		a.log.Warn("could not close the port", "error", err)
	}
	a.client = nil
}

// close fails the queries under way, and all later ones.
func (a *administrator) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.disconnect()
}
