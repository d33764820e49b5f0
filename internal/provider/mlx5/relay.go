package mlx5

import (
	"cmp"
	"runtime"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// relay has the adapter place a scattered message where the CPU cannot. It sends the message again,
// on a private QP that is connected to itself and does not scatter to CQE.
type relay struct {
	// qp is nil until it is needed.
	qp *QP
	// path and pkeyIndex are those of the QP that it serves.
	path      abi.QPDest
	pkeyIndex uint16
	failed    bool
}

// place copies data to sge. A failure can take seconds, so after one it fails at once until the QP is connected again.
func (r *relay) place(served *QP, sge work.SGE, data []byte) bool {
	served.mu.Lock()
	defer served.mu.Unlock()
	r.failed = r.failed || r.qp == nil && r.open(served) != nil || !r.send(sge, data)
	return !r.failed
}

func (r *relay) send(sge work.SGE, data []byte) bool {
	const timeout = 5 * time.Second // for an adapter that has stopped
	r.qp.PostRecv([]work.Recv{{SGL: []work.SGE{sge}}})
	_, _ = r.qp.PostSend([]work.Send{{Inline: data}}, nil) // Both queues are empty.
	var done [2]work.Completion
	for left, start := len(done), time.Now(); left > 0; runtime.Gosched() {
		late := time.Since(start) > timeout
		n, failed := r.qp.recvCQ.Poll(done[:])
		if left -= n; failed || late && left > 0 {
			return false
		}
	}
	return true
}

func (r *relay) open(served *QP) error {
	d, path := served.owner, r.path
	port, err := command.QueryPort(d.Dev, path.PortNum)
	gid, gidErr := command.QueryGID(d.Dev, path.PortNum, uint32(path.SGIDIndex))
	if err = cmp.Or(err, gidErr); err != nil {
		return err
	}
	path.DLID, path.DGID = port.LegacyResp.LID, gid.GID
	cq, err := d.NewCQ(command.CQSpec{Depth: 2})
	if err != nil {
		return err
	}
	qp, err := d.NewQP(provider.QPSpec{SendCQ: cq, RecvCQ: cq, Command: command.QPSpec{
		Type: abi.IB_UVERBS_QPT_RC, PD: served.recvPD, SendCQ: cq.Handle(), RecvCQ: cq.Handle(),
		Cap: abi.QPCap{MaxSendWR: 1, MaxRecvWR: 1, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: maxScattered},
	}})
	if err != nil {
		return provider.Abandon(cq, err)
	}
	r.qp = qp.(*QP)
	const mtu256, timeout67ms, retries = 1, 14, 7
	cmd := abi.ModifyQP{
		Dest: path, PortNum: path.PortNum, PKeyIndex: r.pkeyIndex, DestQPNum: r.qp.number, PathMTU: mtu256, Timeout: timeout67ms, RetryCnt: retries,
	}
	for i, mask := range []uint32{
		abi.IB_QP_PORT | abi.IB_QP_PKEY_INDEX | abi.IB_QP_ACCESS_FLAGS,
		abi.IB_QP_AV | abi.IB_QP_PATH_MTU | abi.IB_QP_DEST_QPN | abi.IB_QP_RQ_PSN | abi.IB_QP_MAX_DEST_RD_ATOMIC | abi.IB_QP_MIN_RNR_TIMER,
		abi.IB_QP_SQ_PSN | abi.IB_QP_MAX_QP_RD_ATOMIC | abi.IB_QP_TIMEOUT | abi.IB_QP_RETRY_CNT | abi.IB_QP_RNR_RETRY,
	} {
		cmd.AttrMask, cmd.QPState = mask|abi.IB_QP_STATE, abi.IB_QPS_INIT+uint8(i) // then RTR and RTS
		if err := r.qp.Modify(cmd); err != nil {
			return err
		}
	}
	return nil
}

// close leaves to the device's Close whatever the kernel will not destroy.
func (r *relay) close() {
	if r.qp != nil {
		_ = provider.Abandon(r.qp, nil)
		_ = provider.Abandon(r.qp.recvCQ, nil)
		r.qp = nil
	}
}
