package main

import "github.com/goverbs/goverbs/uverbs/work"

// On iWARP, a send that finds no receive ends the connection. So in send-bw the client spends a
// credit on each message. It starts with one for each of the server's receives, and each empty
// message from the server stands for half as many more.

// creditDepth is more than the messages that a lane's credits can be spread over.
const creditDepth = 8

func (s *side) usesCredits() bool {
	return s.op == work.SendMessage && !s.latency && s.dev.Attr().IWARP
}

// startCredits is given the number of the peer's receives.
func (s *side) startCredits(receives int) error {
	if !s.isClient() {
		s.creditStep = max(s.rxDepth/2, 1)
		return nil
	}
	s.creditStep = max(receives/2, 1)
	for i := range s.lanes {
		s.lanes[i].credits = receives
		if err := s.lanes[i].awaitCredits(creditDepth); err != nil {
			return err
		}
	}
	return nil
}

// grant tells the client of the receives that have been replaced on a lane.
func (s *side) grant(l *lane, replaced int) error {
	for l.credits += replaced; l.credits >= s.creditStep; l.credits -= s.creditStep {
		if _, err := l.qp.PostSend([]work.Send{{}}); err != nil {
			return err
		}
	}
	return nil
}

// awaitCredits posts receives for the server's grants.
func (l *lane) awaitCredits(n int) error {
	var empty [creditDepth]work.Recv
	_, err := l.qp.PostRecv(empty[:n])
	return err
}
