package server_test

import (
	"bytes"
	"context"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/testkit/servertest"
)

type lockedLog struct {
	sync.Mutex
	bytes.Buffer
}

func (l *lockedLog) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.Buffer.Write(p)
}

func failure[T any](_ T, err error) error { return err }

func TestADryRunAnswersAsTheChangeDoesAndStoresNothing(t *testing.T) {
	var log lockedLog
	s := servertest.StartWith(t, servertest.Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
	berth := s.Client
	type objects struct{ ranges, nodes, claims, grants, bans int }
	count := func() (o objects) {
		must(t, s.Registry.Read(t.Context(), func(state *ledger.State) {
			o = objects{len(state.Ranges()), len(state.Nodes()), state.ClaimCount(), len(state.Grants("", "", time.Now())), len(state.Bans(time.Now()))}
		}))
		return o
	}
	node := api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1")}
	tools := api.Range{Name: "default", Ports: api.Spans{{First: 7100, Last: 7100}}}
	claim := func(name string) func(context.Context) error {
		return func(ctx context.Context) error {
			return failure(berth.PutClaim(ctx, api.Claim{Name: name, Node: "n1", Ports: []api.Port{{Name: "http"}}}))
		}
	}
	from := []api.Source{"198.51.100.7"}
	grant := api.Grant{Name: "g", Claim: "a", From: from, For: api.Duration(time.Hour)}
	for i, step := range []struct {
		change  func(context.Context) error
		refusal api.Code
	}{
		{func(ctx context.Context) error { return failure(berth.PutRange(ctx, tools)) }, ""},
		{claim("a"), api.CodeNodeUnknown},
		{func(ctx context.Context) error { return failure(berth.PutNode(ctx, node)) }, ""},
		{claim("a"), ""},
		{claim("b"), api.CodeRangeExhausted},
		{func(ctx context.Context) error { return berth.DeleteRange(ctx, "default") }, api.CodeRangeInUse},
		{func(ctx context.Context) error { return failure(berth.PutGrant(ctx, grant)) }, ""},
		{func(ctx context.Context) error { return berth.RemoveGrant(ctx, "g") }, ""},
		{func(ctx context.Context) error { return failure(berth.PutBan(ctx, api.Ban{Name: "b", From: from})) }, ""},
		{func(ctx context.Context) error { return berth.RemoveBan(ctx, "b") }, ""},
		{func(ctx context.Context) error { return berth.Release(ctx, "a", "") }, ""},
		{claim("b"), ""},
		{func(ctx context.Context) error { return berth.DeleteNode(ctx, "n1") }, ""},
		{func(ctx context.Context) error { return failure(berth.Apply(ctx, api.Apply{Prune: true})) }, ""},
	} {
		before := count()
		if err := step.change(client.DryRun(t.Context())); api.CodeOf(err) != step.refusal || count() != before {
			t.Fatalf("step %d as a dry run gave %v, and took %+v to %+v", i, err, before, count())
		}
		if err := step.change(t.Context()); api.CodeOf(err) != step.refusal || (count() == before) != (err != nil) {
			t.Fatalf("step %d gave %v, and took %+v to %+v", i, err, before, count())
		}
	}
	s.Stop() // which writes out the claim log
	log.Lock()
	defer log.Unlock()
	for line, want := range map[string]int{"claim made": 2, "claim ended": 2, "grant made": 1, "ban removed": 1, "range created": 1, "node removed": 1} {
		if got := strings.Count(log.String(), line); got != want {
			t.Errorf("the log has %q %d times, want %d", line, got, want)
		}
	}
}

func TestACallWithoutADryRunIsRefused(t *testing.T) {
	s, _ := cluster(t)
	_, err := s.Client.CreateToken(client.DryRun(t.Context()), api.Token{Name: "new", Role: api.RoleReader})
	wantRefusal(t, err, api.CodeInvalid, `no parameter "dryRun"`)
}
