package efa

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// QP is a UD or SRD queue pair.
type QP struct {
	send           sendQueue
	sendCQ, recvCQ provider.CQ
	device         *device
	pd             *domain
	// leaving is set once the kernel may reuse the QP's number. The table's lock guards it.
	leaving bool
	// isReset is set from a reset until the QP leaves that state.
	isReset bool
	command.QP
	recv recvQueue
}

func (d *device) NewQP(spec provider.QPSpec) (provider.QP, error) {
	if spec.SRQ != nil {
		return nil, errNoSRQ
	}
	size, descriptors, err := d.sizeQP(spec.Command.Cap)
	if err != nil {
		return nil, err
	}
	spec.Command.Cap = size
	cmd := abi.EFACreateQP{
		SQRingSize: size.MaxSendWR * wqeSize, RQRingSize: descriptors * recvDescriptorSize,
		DriverQPType: abi.EFA_QP_DRIVER_TYPE_SRD, // The kernel ignores it for UD.
	}
	var resp abi.EFACreateQPResp
	core, err := command.NewQP(d.Dev, spec.Command, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	core.Granted = size
	qp := &QP{QP: core, device: d, pd: spec.PD.(*domain), sendCQ: spec.SendCQ, recvCQ: spec.RecvCQ}
	if err := qp.adopt(descriptors, &resp); err != nil {
		return nil, provider.Abandon(qp, err)
	}
	return qp, nil
}

// sizeQP returns the capacities that a QP gets, and the size of its receive ring.
func (d *device) sizeQP(want abi.QPCap) (size abi.QPCap, descriptors uint32, err error) {
	most := d.QPLimits(0, want)
	most.MaxInlineData = min(uint32(d.context.InlineBufSize), inlineRoom)
	if want.MaxSendWR > most.MaxSendWR || want.MaxRecvWR > most.MaxRecvWR || want.MaxInlineData > most.MaxInlineData ||
		want.MaxSendSGE > most.MaxSendSGE || want.MaxRecvSGE > most.MaxRecvSGE {
		return size, 0, fmt.Errorf("a QP of %+v passes the limits, %+v: %w", want, most, syscall.EINVAL)
	}
	size = want
	size.MaxSendWR = provider.CeilPow2(max(want.MaxSendWR, uint32(d.context.MinSQWR)))
	size.MaxRecvSGE = max(want.MaxRecvSGE, 1)
	descriptors = provider.CeilPow2(max(want.MaxRecvWR, 1) * size.MaxRecvSGE)
	size.MaxRecvWR = descriptors / size.MaxRecvSGE
	return size, descriptors, nil
}

// adopt maps what the kernel has made, and lets the CQs find the QP.
func (qp *QP) adopt(descriptors uint32, resp *abi.EFACreateQPResp) error {
	d := qp.device
	if err := qp.recv.init(d.Dev, qp.Granted, descriptors, resp); err != nil {
		return err
	}
	if err := qp.send.init(d.Dev, qp.Granted.MaxSendWR, &d.context, resp); err != nil {
		return err
	}
	return d.qps.add(qp)
}

// Destroy destroys the kernel's QP. Its completions can be polled until Release.
func (qp *QP) Destroy() error {
	qp.device.qps.setLeaving(qp, true)
	err := qp.QP.Destroy()
	if err != nil {
		qp.device.qps.setLeaving(qp, false)
	}
	return err
}

// Release lets go of the queues. A poll that has already found the QP touches only its request tables.
func (qp *QP) Release() {
	qp.device.qps.remove(qp)
	qp.send.doorbell.page.Unmap()
	qp.send.ring.Unmap()
	qp.recv.doorbell.page.Unmap()
	sys.UnmapBoth(qp.recv.mapping, nil)
}

// Modify applies the attributes that cmd's mask names.
//
// A reset empties both queues, in two steps. The adapter may complete requests until the kernel has
// reset it, and the caller polls those afterwards, so their slots are kept until the next Modify.
// No request can be posted before that.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	if cmd.AttrMask&abi.IB_QP_RNR_RETRY != 0 && !qp.device.has(abi.EFA_QUERY_DEVICE_CAPS_RNR_RETRY) {
		return fmt.Errorf("this adapter cannot set its RNR retries: %w", errors.ErrUnsupported)
	}
	if qp.isReset {
		// The send queue keeps its phase. Nothing says what the adapter expects, and libefa keeps it.
		qp.send.produced, qp.recv.produced = 0, 0
		qp.send.requests.discard()
		qp.recv.requests.discard()
	}
	if err := qp.QP.Modify(cmd); err != nil {
		return err
	}
	if cmd.AttrMask&abi.IB_QP_STATE != 0 {
		qp.isReset = cmd.QPState == abi.IB_QPS_RESET
	}
	return nil
}

// Discarded reports the requests that a reset has left without a completion.
func (qp *QP) Discarded(report func(id uint64, send bool)) {
	for _, id := range qp.send.requests.discard() {
		report(id, true)
	}
	for _, id := range qp.recv.requests.discard() {
		report(id, false)
	}
}

// Query leaves out the attributes that EFA lacks, because the kernel refuses a query that names any.
func (qp *QP) Query(mask uint32) (abi.QueryQPResp, error) {
	const known = abi.IB_QP_STATE | abi.IB_QP_PKEY_INDEX | abi.IB_QP_PORT | abi.IB_QP_QKEY | abi.IB_QP_SQ_PSN | abi.IB_QP_RNR_RETRY
	return qp.QP.Query(mask & known)
}

// PendingSends counts from the oldest send whose completion has not been polled to the newest.
func (qp *QP) PendingSends() int { return qp.pending(&qp.send.requests) }

// PendingRecvs does the same for receives.
func (qp *QP) PendingRecvs() int { return qp.pending(&qp.recv.requests) }

func (qp *QP) pending(requests *requestTable) int {
	if qp.isReset {
		return 0
	}
	return requests.span()
}
