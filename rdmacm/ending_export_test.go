package rdmacm

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/uverbs"
)

// SetAnswerLimit changes how long a wait for the peer lasts with no deadline, until the test ends.
func SetAnswerLimit(t testing.TB, limit time.Duration) {
	before := answerLimit
	answerLimit = limit
	t.Cleanup(func() { answerLimit = before })
}

// IgnoreQP makes a connection as unaware of its QP's failure as a C program's is, by taking its watch.
func IgnoreQP(qp *uverbs.QP) { qpwatch.Start(qp, func() {}) }
