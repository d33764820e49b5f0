package main

import "github.com/goverbs/goverbs/uverbs/work"

// On iWARP, a send that finds no receive ends the connection. So in send-bw the client spends a
// credit on each message. It starts with one for each of the server's receives, and each empty
// message from the server stands for half as many more.

// creditDepth exceeds the number of grants that can be on their way to one QP.
const creditDepth = 8

func (s *side) usesCredits() bool {
	return s.op == work.SendMessage && !s.latency && s.Dev.Attr().IWARP
}

// startCredits is given the number of the peer's receives.
func (s *side) startCredits(receives int) error {
	if !s.isClient() {
		s.creditStep = max(s.rxDepth/2, 1)
		return nil
	}
	s.creditStep = max(receives/2, 1)
	for i := range s.states {
		s.states[i].credits = receives
		if err := s.states[i].awaitCredits(creditDepth); err != nil {
			return err
		}
	}
	return nil
}

// grant tells the client of the receives that have been replaced on a QP.
func (s *side) grant(q *qpState, replaced int) error {
	for q.credits += replaced; q.credits >= s.creditStep; q.credits -= s.creditStep {
		if err := q.qp.SendInline(0, nil, 0); err != nil {
			return err
		}
	}
	return nil
}

// awaitCredits posts receives for the server's grants.
func (q *qpState) awaitCredits(n int) error {
	var empty [creditDepth]work.Recv
	_, err := q.qp.PostRecv(empty[:n])
	return err
}
