package netlinkls_test

import (
	"context"
	"log"

	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/netlinkls"
)

// This service asks the administrator for each path, and applies a policy:
// datagrams travel on service level 1.
func ExampleServer() {
	administrator, err := sa.Open("mlx5_0", 1, nil)
	if err != nil {
		log.Fatal(err)
	}
	resolve := func(ctx context.Context, r netlinkls.PathRequest) ([]netlinkls.Path, error) {
		query, mask := r.Query()
		if r.Use == netlinkls.UseUnidirectional {
			query.SL, mask = 1, mask|sa.PathSL
		}
		path, err := administrator.Path(ctx, query, mask)
		if err != nil {
			return nil, err
		}
		return netlinkls.PathSet{Primary: netlinkls.Paths{Outbound: &path}}.For(r.Use)
	}
	server := netlinkls.Server{Paths: netlinkls.PathResolverFunc(resolve)}
	log.Fatal(server.ListenAndServe())
}
