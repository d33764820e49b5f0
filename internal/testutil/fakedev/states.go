//go:build linux

package fakedev

import (
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// Sets of attributes, by the transports that have them.
const (
	commonAttrs    = abi.IB_QP_STATE | abi.IB_QP_CUR_STATE | abi.IB_QP_EN_SQD_ASYNC_NOTIFY | abi.IB_QP_PKEY_INDEX | abi.IB_QP_PORT | abi.IB_QP_SQ_PSN
	connectedAttrs = abi.IB_QP_ACCESS_FLAGS | abi.IB_QP_AV | abi.IB_QP_PATH_MTU | abi.IB_QP_DEST_QPN | abi.IB_QP_RQ_PSN | pathAttrs
	pathAttrs      = abi.IB_QP_ALT_PATH | abi.IB_QP_PATH_MIG_STATE
	requesterAttrs = abi.IB_QP_TIMEOUT | abi.IB_QP_RETRY_CNT | abi.IB_QP_RNR_RETRY | abi.IB_QP_MAX_QP_RD_ATOMIC
	responderAttrs = abi.IB_QP_MAX_DEST_RD_ATOMIC | abi.IB_QP_MIN_RNR_TIMER
	admissionAttrs = abi.IB_QP_ACCESS_FLAGS | abi.IB_QP_QKEY
	runningAttrs   = abi.IB_QP_CUR_STATE | admissionAttrs | pathAttrs | abi.IB_QP_MIN_RNR_TIMER
)

var attrsOf = map[uint8]uint32{
	abi.IB_UVERBS_QPT_RC:     commonAttrs | connectedAttrs | requesterAttrs | responderAttrs,
	abi.IB_UVERBS_QPT_UC:     commonAttrs | connectedAttrs,
	abi.IB_UVERBS_QPT_UD:     commonAttrs | abi.IB_QP_QKEY,
	abi.IB_UVERBS_QPT_DRIVER: commonAttrs | abi.IB_QP_QKEY,
}

// transitions gives what each change of state needs, and what else it allows.
var transitions = map[[2]uint8][2]uint32{
	{abi.IB_QPS_RESET, abi.IB_QPS_INIT}: {abi.IB_QP_PKEY_INDEX | abi.IB_QP_PORT | admissionAttrs, 0},
	{abi.IB_QPS_INIT, abi.IB_QPS_INIT}:  {0, abi.IB_QP_PKEY_INDEX | abi.IB_QP_PORT | admissionAttrs},
	{abi.IB_QPS_INIT, abi.IB_QPS_RTR}: {
		abi.IB_QP_AV | abi.IB_QP_PATH_MTU | abi.IB_QP_DEST_QPN | abi.IB_QP_RQ_PSN | responderAttrs,
		abi.IB_QP_PKEY_INDEX | admissionAttrs | abi.IB_QP_ALT_PATH,
	},
	{abi.IB_QPS_RTR, abi.IB_QPS_RTS}: {abi.IB_QP_SQ_PSN | requesterAttrs, runningAttrs},
	{abi.IB_QPS_RTS, abi.IB_QPS_RTS}: {0, runningAttrs},
	{abi.IB_QPS_RTS, abi.IB_QPS_SQD}: {0, abi.IB_QP_EN_SQD_ASYNC_NOTIFY},
	{abi.IB_QPS_SQD, abi.IB_QPS_RTS}: {0, runningAttrs},
	{abi.IB_QPS_SQD, abi.IB_QPS_SQD}: {0, abi.IB_QP_PKEY_INDEX | abi.IB_QP_PORT | abi.IB_QP_AV | admissionAttrs | pathAttrs | requesterAttrs | responderAttrs},
	{abi.IB_QPS_SQE, abi.IB_QPS_RTS}: {0, abi.IB_QP_CUR_STATE | admissionAttrs},
}

func (k *Kernel) checkTransition(qp *QP, cmd *abi.ModifyQP) error {
	from, to, mask := qp.Attr.QPState, cmd.QPState, cmd.AttrMask
	rule, ok := transitions[[2]uint8{from, to}]
	if !ok && to != abi.IB_QPS_RESET && (to != abi.IB_QPS_ERR || from == abi.IB_QPS_RESET) {
		return refuse(syscall.EINVAL, "a QP cannot go from state %d to %d", from, to)
	}
	needs, allows := rule[0]&attrsOf[qp.Type], (rule[0]|rule[1]|abi.IB_QP_STATE)&attrsOf[qp.Type]
	if qp.Type == abi.IB_UVERBS_QPT_DRIVER && from == abi.IB_QPS_RTR && to == abi.IB_QPS_RTS {
		allows |= abi.IB_QP_RNR_RETRY
	}
	switch {
	case needs&^mask != 0 || mask&^allows != 0:
		return refuse(syscall.EINVAL, "from state %d to %d, the mask lacks %#x and may not have %#x", from, to, needs&^mask, mask&^allows)
	case mask&abi.IB_QP_PKEY_INDEX != 0 && cmd.PKeyIndex >= k.Model.port().PKeyTblLen:
		return refuse(syscall.EINVAL, "there is no P_Key %d", cmd.PKeyIndex)
	case mask&abi.IB_QP_PORT != 0 && cmd.PortNum != 1:
		return checkPort(uint64(cmd.PortNum))
	case mask&abi.IB_QP_AV != 0:
		return k.checkAddress(cmd.Dest.PortNum, cmd.Dest.IsGlobal, cmd.Dest.SGIDIndex)
	}
	return nil
}

// merge copies the attributes that cmd selects.
func merge(a, cmd *abi.ModifyQP) {
	a.QPState = cmd.QPState
	take(cmd, abi.IB_QP_ACCESS_FLAGS, &a.QPAccessFlags, cmd.QPAccessFlags)
	take(cmd, abi.IB_QP_PKEY_INDEX, &a.PKeyIndex, cmd.PKeyIndex)
	take(cmd, abi.IB_QP_PORT, &a.PortNum, cmd.PortNum)
	take(cmd, abi.IB_QP_QKEY, &a.QKey, cmd.QKey)
	take(cmd, abi.IB_QP_AV, &a.Dest, cmd.Dest)
	take(cmd, abi.IB_QP_PATH_MTU, &a.PathMTU, cmd.PathMTU)
	take(cmd, abi.IB_QP_TIMEOUT, &a.Timeout, cmd.Timeout)
	take(cmd, abi.IB_QP_RETRY_CNT, &a.RetryCnt, cmd.RetryCnt)
	take(cmd, abi.IB_QP_RNR_RETRY, &a.RNRRetry, cmd.RNRRetry)
	take(cmd, abi.IB_QP_RQ_PSN, &a.RQPSN, cmd.RQPSN)
	take(cmd, abi.IB_QP_SQ_PSN, &a.SQPSN, cmd.SQPSN)
	take(cmd, abi.IB_QP_MAX_QP_RD_ATOMIC, &a.MaxRdAtomic, cmd.MaxRdAtomic)
	take(cmd, abi.IB_QP_MAX_DEST_RD_ATOMIC, &a.MaxDestRdAtomic, cmd.MaxDestRdAtomic)
	take(cmd, abi.IB_QP_MIN_RNR_TIMER, &a.MinRNRTimer, cmd.MinRNRTimer)
	take(cmd, abi.IB_QP_DEST_QPN, &a.DestQPNum, cmd.DestQPNum)
}

func take[T any](cmd *abi.ModifyQP, attr uint32, field *T, value T) {
	if cmd.AttrMask&attr != 0 {
		*field = value
	}
}
