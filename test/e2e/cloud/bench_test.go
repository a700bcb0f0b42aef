//go:build e2e && linux

package cloud_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// BenchmarkTargetGrantToCloud times a grant from its request to Berth until its write arrives at the
// cloud's API, against one such write sent straight to that API. Both are medians of 21, and the
// target is a ratio of at most 10. It also counts the writes while 1,000 claims come and go, which must be none.
func BenchmarkTargetGrantToCloud(b *testing.B) {
	for _, name := range []string{"aws", "gcp"} {
		b.Run(name, func(b *testing.B) {
			s := newSite(b, clouds()[name])
			s.startAdapter("--poll", "15s")
			berth, err := client.New(client.Config{Transport: s.Transport()})
			must(b, err)
			for b.Loop() {
				var grants, calls []time.Duration
				for round := range 21 {
					grants = append(grants, s.timeGrant(berth))
					began := time.Now()
					s.call(round)
					calls = append(calls, time.Since(began))
				}
				grant, call := median(grants), median(calls)
				b.ReportMetric(grant.Seconds()*1000, "grant-ms")
				b.ReportMetric(call.Seconds()*1000, "call-ms")
				b.ReportMetric(float64(grant)/float64(call), "x-call")
				b.ReportMetric(float64(s.churn(berth)), "writes-for-1000-claims")
			}
		})
	}
}

func median(all []time.Duration) time.Duration { return slices.Sorted(slices.Values(all))[len(all)/2] }

// timeGrant makes a grant, and removes it again.
func (s *site) timeGrant(berth *client.Client) time.Duration {
	ctx, before, began := s.t.Context(), s.Calls().Writes, time.Now()
	settle := func(writes int) {
		waited, err := berth.Wait(ctx, api.Wait{Claim: "arena", Grant: "visit", For: api.Duration(lab.Patience)})
		must(s.t, errors.Join(err, waited.Err()))
		s.awaitWrites(before + writes)
	}
	_, err := berth.PutGrant(ctx, api.Grant{Name: "visit", Claim: "arena", From: []api.Source{"203.0.113.7"}, For: api.Duration(time.Hour)})
	must(s.t, err)
	settle(2) // the rule and the note
	took := s.Calls().LastWrite.Sub(began)
	must(s.t, berth.RemoveGrant(ctx, "visit"))
	settle(4)
	return took
}

// awaitWrites returns once the cloud has had so many, and the adapter has been quiet for a moment.
func (s *site) awaitWrites(writes int) {
	var last int
	var since time.Time
	lab.Eventually(s.t, "the adapter's writes", func() error {
		calls := s.Calls()
		if calls.All != last {
			last, since = calls.All, time.Now()
		}
		if calls.Writes < writes || time.Since(since) < 100*time.Millisecond {
			return fmt.Errorf("there are %d of %d", calls.Writes, writes)
		}
		return nil
	})
}

// churn returns how many writes a thousand claims cause, beside those of a grant that shows that the adapter has seen them.
func (s *site) churn(berth *client.Client) int {
	before := s.Calls().Writes
	for i := range 1000 {
		c, err := berth.PutClaim(s.t.Context(), api.Claim{Name: fmt.Sprint("c", i), Node: "n1", Ports: []api.Port{{Name: "p", Range: "tools"}}})
		must(s.t, errors.Join(err, berth.Release(s.t.Context(), c.Name, c.UID)))
	}
	s.timeGrant(berth)
	return s.Calls().Writes - before - 4
}
