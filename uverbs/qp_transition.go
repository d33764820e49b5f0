package uverbs

import (
	"strings"

	"github.com/goverbs/goverbs/internal/errs"
)

// Which attributes a transport has at all.
const (
	reliableAttrs  = AttrACKTimeout | AttrRetries | AttrRNRRetries | AttrMinRNRTimer | AttrInitiatorDepth | AttrResponderResources
	connectedAttrs = AttrAccess | AttrAddress | AttrPathMTU | AttrDestQP | AttrRecvPSN | AttrAltPath | AttrMigrationState
)

func (t Transport) attrs() QPAttrMask {
	switch t {
	case RC:
		return allAttrs &^ AttrQKey
	case UC:
		return allAttrs &^ (AttrQKey | reliableAttrs)
	default:
		return allAttrs &^ (reliableAttrs | connectedAttrs)
	}
}

// transitionRule lists what a change of state needs and allows, of the attributes that the transport has.
type transitionRule struct{ needs, allows QPAttrMask }

const (
	initAttrs    = AttrPort | AttrPKeyIndex | AttrAccess | AttrQKey
	rtrAttrs     = AttrAddress | AttrPathMTU | AttrDestQP | AttrRecvPSN | AttrResponderResources | AttrMinRNRTimer
	rtsAttrs     = AttrSendPSN | AttrACKTimeout | AttrRetries | AttrRNRRetries | AttrInitiatorDepth
	runningAttrs = AttrCurrentState | AttrAccess | AttrQKey | AttrAltPath | AttrMigrationState | AttrMinRNRTimer
)

var transitions = map[[2]QPState]transitionRule{
	{StateReset, StateInit}: {needs: initAttrs},
	{StateInit, StateInit}:  {allows: initAttrs},
	{StateInit, StateRTR}:   {needs: rtrAttrs, allows: AttrAccess | AttrPKeyIndex | AttrQKey | AttrAltPath},
	{StateRTR, StateRTS}:    {needs: rtsAttrs, allows: runningAttrs},
	{StateRTS, StateRTS}:    {allows: runningAttrs},
	{StateRTS, StateSQD}:    {allows: AttrNotifyDrained},
	{StateSQD, StateRTS}:    {allows: runningAttrs},
	{StateSQD, StateSQD}:    {allows: initAttrs | reliableAttrs | AttrAddress | AttrAltPath | AttrMigrationState},
	{StateSQE, StateRTS}:    {allows: AttrCurrentState | AttrAccess | AttrQKey},
}

// checkTransition finds why the kernel refused a modify. It never runs first, since a driver may allow more.
func checkTransition(t Transport, from, to QPState, mask QPAttrMask) error {
	rule, ok := transitions[[2]QPState{from, to}]
	if !ok && to != StateReset && (to != StateError || from == StateReset) {
		return errs.Explain(ErrState, "a QP cannot go from %s to %s%s", from, to, from.advice())
	}
	needs, allows := rule.needs&t.attrs(), (rule.needs|rule.allows|AttrState)&t.attrs()
	if t == SRD && from == StateRTR && to == StateRTS {
		allows |= AttrRNRRetries
	}
	var faults []string
	if missing := needs &^ mask; missing != 0 {
		faults = append(faults, "needs "+missing.String())
	}
	if forbidden := mask &^ allows; forbidden != 0 {
		faults = append(faults, "does not allow "+forbidden.String())
	}
	if faults == nil {
		return nil
	}
	return errs.Invalid("on %s, going from %s to %s %s", t, from, to, strings.Join(faults, " and "))
}
