package main

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestTasksFillTheLanes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lengths := []time.Duration{5, 2, 2, 2}
		began, starts := time.Now(), make([]time.Duration, len(lengths))
		var tasks []task
		for i, length := range lengths {
			tasks = append(tasks, func(context.Context) error {
				starts[i] = time.Since(began)
				time.Sleep(length)
				return nil
			})
		}
		err := runTasks(t.Context(), 2, tasks)
		if want := []time.Duration{0, 0, 2, 4}; err != nil || !slices.Equal(starts, want) || time.Since(began) != 6 {
			t.Errorf("started at %v and ended at %v with %v; want %v and 6ns", starts, time.Since(began), err, want)
		}
	})
}

func TestAnErrorEndsEveryTask(t *testing.T) {
	broken := errors.New("broken")
	err := runTasks(t.Context(), 2, []task{
		func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
		func(context.Context) error { return broken },
		func(context.Context) error { t.Error("a task started after the error"); return nil },
	})
	if !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}
