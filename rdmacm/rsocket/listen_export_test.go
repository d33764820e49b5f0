package rsocket

// Waitlisted counts the connections that are waiting out a shortage.
func Waitlisted() int { return int(waitlisted.Load()) }

// Tests replace these.
var (
	ResolveRoute = &resolveRoute
	AnswerLimit  = &answerLimit
)
