package rsocket

// Starved counts the connections that are waiting out a shortage.
func Starved() int { return int(starved.Load()) }

// Tests replace these.
var (
	ResolveRoute = &resolveRoute
	AnswerLimit  = &answerLimit
)
