package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// AH is an address handle: an Address made ready for datagrams.
type AH struct {
	obj      object
	pd       *PD
	provider provider.AH
	handle   work.Handle
	address  Address
}

// NewAH creates an address handle. On RoCE it waits for the peer's address to resolve, for up to a second.
func (pd *PD) NewAH(address Address) (*AH, error) {
	ah := &AH{pd: pd}
	return createIn(pd, "create an address handle in", &ah.obj, ah, kindAH, func(d *Device) (err error) {
		if err := pd.destroyClosedAHs(); err != nil {
			return err
		}
		if ah.address, err = d.resolve(address); err != nil {
			return err
		}
		if ah.provider, err = d.provider.NewAH(pd.provider, ah.address.ahAttr(), uint8(ah.address.Source.Type)); err != nil {
			return d.explainAH(&ah.address, err)
		}
		if ah.handle, err = pd.ahs.add(ah); err != nil {
			_ = ah.provider.Destroy()
		}
		return err
	})
}

// explainAH adds the likely cause when the kernel refuses a resolved address.
func (d *Device) explainAH(a *Address, err error) error {
	// efa_create_ah passes nothing but the GID to the adapter, whose refusals are all EINVAL.
	if d.findTransport(SRD) != nil && errors.Is(err, syscall.EINVAL) {
		return fmt.Errorf("%w: the adapter cannot reach %s; check that this is the GID of the peer's EFA, not its IP address, "+
			"and that both instances are in one VPC and availability zone", err, a.GID)
	}
	return a.explainUnreachable(err)
}

// Address returns the handle's address, with its defaults filled in. It has a GID only if packets carry one.
func (ah *AH) Address() Address { return orZero(ah).address }

// Dest returns the destination of a datagram for a QP at this address.
func (ah *AH) Dest(qp work.QPN, qkey work.QKey) work.Dest {
	if ah == nil {
		return work.Dest{}
	}
	return work.Dest{AH: ah.handle, QP: qp, QKey: qkey}
}

func (ah *AH) String() string { return fmt.Sprintf("AH %d", orZero(ah).obj.id) }

// Close destroys the handle. Sends already posted still go out, but later posts to its destinations fail.
func (ah *AH) Close() error { return orZero(ah).obj.close() }

// closedAH is a closed address handle that the device may still need. It is destroyed once each
// QP has completed the sends that were outstanding at the Close.
type closedAH struct {
	provider provider.AH
	marks    []sendMark
}

func (ah *AH) destroy(teardown) error {
	pd := ah.pd
	pd.ahs.remove(ah.handle)
	closed := closedAH{provider: ah.provider}
	pd.mu.Lock()
	for qp := range pd.datagramQPs {
		qp.sendMu.Lock()
		qp.route = route{} // It may be this handle.
		closed.marks = append(closed.marks, sendMark{qp, qp.posted})
		qp.sendMu.Unlock()
	}
	pd.closedAHs = append(pd.closedAHs, closed)
	pd.mu.Unlock()
	_ = pd.destroyClosedAHs() // One that fails is kept, and is reported by the next NewAH or by PD.Close.
	return nil
}

// destroyClosedAHs destroys the closed address handles that no send needs any more.
func (pd *PD) destroyClosedAHs() (err error) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	pd.closedAHs = slices.DeleteFunc(pd.closedAHs, func(r closedAH) bool {
		if slices.ContainsFunc(r.marks, sendMark.pending) {
			return false
		}
		failure := r.provider.Destroy()
		if failure != nil {
			err = fmt.Errorf("destroy a closed address handle: %w", failure)
		}
		return failure == nil
	})
	return err
}

// sendMark is a position in a QP's sequence of sends.
type sendMark struct {
	qp     *QP
	posted uint64
}

// pending reports whether the device may still read a send from before the mark.
func (m sendMark) pending() bool {
	m.qp.sendMu.Lock()
	defer m.qp.sendMu.Unlock()
	return !m.qp.released && m.qp.finishedSends() < m.posted
}
