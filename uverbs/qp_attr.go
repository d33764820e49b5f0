package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/uverbs/work"
)

// QPState is the state of a queue pair.
type QPState uint8

// The states of a queue pair.
const (
	StateReset QPState = abi.IB_QPS_RESET
	StateInit  QPState = abi.IB_QPS_INIT // receives can be posted
	StateRTR   QPState = abi.IB_QPS_RTR  // ready to receive
	StateRTS   QPState = abi.IB_QPS_RTS  // ready to send
	StateSQD   QPState = abi.IB_QPS_SQD  // starts no new sends
	StateSQE   QPState = abi.IB_QPS_SQE  // an unreliable QP's send has failed
	StateError QPState = abi.IB_QPS_ERR  // flushes every request
)

var stateNames = map[QPState]string{
	StateReset: "RESET", StateInit: "INIT", StateRTR: "RTR", StateRTS: "RTS", StateSQD: "SQD", StateSQE: "SQE", StateError: "ERR",
}

func (s QPState) String() string { return enumName(stateNames, "state", s) }

// MigrationState is the state of a QP's automatic path migration.
type MigrationState uint8

// The states of path migration.
const (
	Migrated       MigrationState = abi.IB_MIG_MIGRATED
	MigrationRearm MigrationState = abi.IB_MIG_REARM
	MigrationArmed MigrationState = abi.IB_MIG_ARMED
)

// QPAttr holds a QP's attributes as verbs defines them, with no defaults: a zero is a zero.
type QPAttr struct {
	State, CurrentState QPState
	// NotifyDrained asks for EventSendQueueDrained on the way to SQD.
	NotifyDrained bool
	// Draining is set by Query while sends are still in progress in SQD.
	Draining bool
	// Access is what the peer may do.
	Access          Access
	Port, PKeyIndex int
	QKey            work.QKey

	Address          Address
	PathMTU          MTU
	DestQP           work.QPN
	RecvPSN, SendPSN PSN

	// InitiatorDepth and ResponderResources are max_rd_atomic and max_dest_rd_atomic.
	InitiatorDepth, ResponderResources int
	// MinRNRTimer is how long the peer is told to wait when no receive is posted. It is rounded up
	// to a value that can be encoded, from 10 µs to 655.36 ms.
	MinRNRTimer time.Duration
	// ACKTimeout is how long to wait before sending again, rounded up to 4.096 µs times a power of
	// two. Zero means for ever.
	ACKTimeout time.Duration
	// Retries and RNRRetries run from 0 to 7. RNRRetries of 7 means no limit.
	// On Soft-RoCE, so does Retries of 7.
	Retries, RNRRetries int

	// AltAddress, AltPKeyIndex and AltACKTimeout make up the alternate path.
	AltAddress     Address
	AltPKeyIndex   int
	AltACKTimeout  time.Duration
	MigrationState MigrationState
}

// QPAttrMask selects fields of a QPAttr, with the values that verbs gives them.
type QPAttrMask uint32

// The fields that can be selected.
const (
	AttrState              QPAttrMask = abi.IB_QP_STATE
	AttrCurrentState       QPAttrMask = abi.IB_QP_CUR_STATE
	AttrNotifyDrained      QPAttrMask = abi.IB_QP_EN_SQD_ASYNC_NOTIFY
	AttrAccess             QPAttrMask = abi.IB_QP_ACCESS_FLAGS
	AttrPKeyIndex          QPAttrMask = abi.IB_QP_PKEY_INDEX
	AttrPort               QPAttrMask = abi.IB_QP_PORT
	AttrQKey               QPAttrMask = abi.IB_QP_QKEY
	AttrAddress            QPAttrMask = abi.IB_QP_AV
	AttrPathMTU            QPAttrMask = abi.IB_QP_PATH_MTU
	AttrACKTimeout         QPAttrMask = abi.IB_QP_TIMEOUT
	AttrRetries            QPAttrMask = abi.IB_QP_RETRY_CNT
	AttrRNRRetries         QPAttrMask = abi.IB_QP_RNR_RETRY
	AttrRecvPSN            QPAttrMask = abi.IB_QP_RQ_PSN
	AttrInitiatorDepth     QPAttrMask = abi.IB_QP_MAX_QP_RD_ATOMIC
	AttrAltPath            QPAttrMask = abi.IB_QP_ALT_PATH
	AttrMinRNRTimer        QPAttrMask = abi.IB_QP_MIN_RNR_TIMER
	AttrSendPSN            QPAttrMask = abi.IB_QP_SQ_PSN
	AttrResponderResources QPAttrMask = abi.IB_QP_MAX_DEST_RD_ATOMIC
	AttrMigrationState     QPAttrMask = abi.IB_QP_PATH_MIG_STATE
	AttrDestQP             QPAttrMask = abi.IB_QP_DEST_QPN

	allAttrs = AttrMigrationState<<1 - 1 | AttrDestQP
)

var attrNames = map[QPAttrMask]string{
	AttrState: "State", AttrCurrentState: "CurrentState", AttrNotifyDrained: "NotifyDrained", AttrAccess: "Access",
	AttrPKeyIndex: "PKeyIndex", AttrPort: "Port", AttrQKey: "QKey", AttrAddress: "Address", AttrPathMTU: "PathMTU",
	AttrACKTimeout: "ACKTimeout", AttrRetries: "Retries", AttrRNRRetries: "RNRRetries", AttrRecvPSN: "RecvPSN",
	AttrInitiatorDepth: "InitiatorDepth", AttrAltPath: "AltPath", AttrMinRNRTimer: "MinRNRTimer", AttrSendPSN: "SendPSN",
	AttrResponderResources: "ResponderResources", AttrMigrationState: "MigrationState", AttrDestQP: "DestQP",
}

func (m QPAttrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		names = append(names, cmp.Or(attrNames[m&-m], fmt.Sprintf("bit %d", bits.TrailingZeros32(uint32(m)))))
	}
	return strings.Join(names, "|")
}

func boundedDuration(field string, value, limit time.Duration) error {
	if value < 0 || value > limit {
		return errs.Invalid("%s is %v, and must be from 0 to %v", field, value, limit)
	}
	return nil
}

// check refuses the selected attribute if it is out of range. The kernel's fields are narrow, and
// not every driver checks them.
func (a *QPAttr) check(which QPAttrMask, d *Device, port *PortAttr) error {
	switch which {
	case AttrState:
		return bounded("State", int(a.State), int(StateError))
	case AttrCurrentState:
		return bounded("CurrentState", int(a.CurrentState), int(StateError))
	case AttrAccess:
		return d.checkAccess(a.Access, remoteAccess|LocalWrite)
	case AttrPKeyIndex:
		return bounded("PKeyIndex", a.PKeyIndex, max(port.PKeyTableSize-1, 0))
	case AttrPathMTU:
		_, err := a.PathMTU.code("PathMTU")
		return err
	case AttrACKTimeout:
		return boundedDuration("ACKTimeout", a.ACKTimeout, ibtime.MaxACK)
	case AttrMinRNRTimer:
		return boundedDuration("MinRNRTimer", a.MinRNRTimer, ibtime.MaxRNR)
	case AttrRetries:
		return bounded("Retries", a.Retries, ibtime.MaxRetries)
	case AttrRNRRetries:
		return bounded("RNRRetries", a.RNRRetries, ibtime.MaxRetries)
	case AttrRecvPSN:
		return bounded("RecvPSN", count(uint32(a.RecvPSN)), max24)
	case AttrSendPSN:
		return bounded("SendPSN", count(uint32(a.SendPSN)), max24)
	case AttrDestQP:
		return bounded("DestQP", count(uint32(a.DestQP)), max24)
	case AttrInitiatorDepth:
		return bounded("InitiatorDepth", a.InitiatorDepth, min(d.attr.MaxInitiatorDepth, math.MaxUint8))
	case AttrResponderResources:
		return bounded("ResponderResources", a.ResponderResources, min(d.attr.MaxResponderResources, math.MaxUint8))
	case AttrAltPath:
		return cmp.Or(bounded("AltPKeyIndex", a.AltPKeyIndex, max(port.PKeyTableSize-1, 0)), boundedDuration("AltACKTimeout", a.AltACKTimeout, ibtime.MaxACK))
	case AttrMigrationState:
		return bounded("MigrationState", int(a.MigrationState), int(MigrationArmed))
	case AttrNotifyDrained, AttrPort, AttrQKey, AttrAddress:
		return nil
	}
	return errs.Invalid("the mask has %s, which is no attribute", which)
}

// command encodes checked attributes, whose addresses have been resolved.
func (a *QPAttr) command(mask QPAttrMask) abi.ModifyQP {
	cmd := abi.ModifyQP{
		AttrMask: uint32(mask), QPState: uint8(a.State), CurQPState: uint8(a.CurrentState), QPAccessFlags: uint32(a.Access),
		PortNum: uint8(a.Port), PKeyIndex: uint16(a.PKeyIndex), QKey: uint32(a.QKey),
		DestQPNum: uint32(a.DestQP), RQPSN: uint32(a.RecvPSN), SQPSN: uint32(a.SendPSN),
		MaxRdAtomic: uint8(a.InitiatorDepth), MaxDestRdAtomic: uint8(a.ResponderResources),
		RetryCnt: uint8(a.Retries), RNRRetry: uint8(a.RNRRetries), PathMigState: uint8(a.MigrationState),
	}
	if mask&AttrAddress != 0 {
		cmd.Dest = a.Address.qpDest()
	}
	if mask&AttrMinRNRTimer != 0 {
		cmd.MinRNRTimer = ibtime.RNRCode(a.MinRNRTimer)
	}
	if mask&AttrACKTimeout != 0 {
		cmd.Timeout = ibtime.ACKCode(a.ACKTimeout)
	}
	if mask&AttrAltPath != 0 {
		cmd.AltDest, cmd.AltPortNum = a.AltAddress.qpDest(), uint8(a.AltAddress.Port)
		cmd.AltPKeyIndex, cmd.AltTimeout = uint16(a.AltPKeyIndex), ibtime.ACKCode(a.AltACKTimeout)
	}
	if mask&AttrPathMTU != 0 {
		cmd.PathMTU, _ = a.PathMTU.code("PathMTU")
	}
	if a.NotifyDrained {
		cmd.EnSQDAsyncNotify = 1
	}
	return cmd
}

func (d *Device) qpAttrOf(r *abi.QueryQPResp) (QPAttr, error) {
	address, err := d.addressOf(&r.Dest)
	alternate, altErr := d.addressOf(&r.AltDest)
	if err = cmp.Or(err, altErr); err != nil {
		return QPAttr{}, err
	}
	return QPAttr{
		State: QPState(r.QPState), CurrentState: QPState(r.QPState), Draining: r.SQDraining != 0, Access: Access(r.QPAccessFlags),
		Port: int(r.PortNum), PKeyIndex: int(r.PKeyIndex), QKey: work.QKey(r.QKey),
		Address: address, PathMTU: mtuOf(r.PathMTU), DestQP: work.QPN(r.DestQPNum), RecvPSN: PSN(r.RQPSN), SendPSN: PSN(r.SQPSN),
		InitiatorDepth: int(r.MaxRdAtomic), ResponderResources: int(r.MaxDestRdAtomic),
		MinRNRTimer: ibtime.RNR(r.MinRNRTimer), ACKTimeout: ibtime.ACK(r.Timeout), Retries: int(r.RetryCnt), RNRRetries: int(r.RNRRetry),
		AltAddress: alternate, AltPKeyIndex: int(r.AltPKeyIndex), AltACKTimeout: ibtime.ACK(r.AltTimeout),
		MigrationState: MigrationState(r.PathMigState),
	}, nil
}
