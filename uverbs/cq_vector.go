package uverbs

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"syscall"
)

// vectorTurns holds a count for each device's name. It begins at random, so that processes with one CQ each spread too.
var vectorTurns sync.Map

func (d *Device) nextVector() int {
	first := new(atomic.Uint64)
	first.Store(uint64(rand.Uint32()))
	turn, _ := vectorTurns.LoadOrStore(d.name, first)
	return int(turn.(*atomic.Uint64).Add(1) % uint64(max(d.attr.CompletionVectors, 1)))
}

// createOnVector settles the CQ's vector, and has the provider create it there.
func (cq *CQ) createOnVector() (err error) {
	d, spec, chosen := cq.obj.dev, &cq.spec, cq.config.Vector != 0
	if !chosen {
		cq.config.Vector = d.nextVector()
	} else if cq.config.Vector == None {
		cq.config.Vector = 0
	}
	if err := bounded("Vector", cq.config.Vector, max(d.attr.CompletionVectors-1, 0)); err != nil {
		return err
	}
	spec.Vector = uint32(cq.config.Vector)
	cq.provider, err = d.provider.NewCQ(*spec)
	// mlx5 asks for a vector's interrupt only when it is first used, and the machine may have none left.
	if !chosen && spec.Vector != 0 && errors.Is(err, syscall.ENOSPC) {
		cq.config.Vector, spec.Vector = 0, 0
		cq.provider, err = d.provider.NewCQ(*spec)
	}
	return err
}

// Vector returns the number of the interrupt that wakes the CQ's waiters.
func (cq *CQ) Vector() int { return orZero(cq).config.Vector }
