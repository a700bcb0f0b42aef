package server_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/testkit/servertest"
)

func sourcesOf(set api.NetworkSet) (from []api.Source) {
	for p := range set.All() {
		from = append(from, api.Source(p.String()))
	}
	return from
}

func TestAListGoesWithItsLastBan(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	s.AddRange(t, "game", "100-109", api.AnySource)
	long := api.Ban{Name: "list", Range: "game", From: sourcesOf(hosts(0, 5000))}
	if dry := succeeds(s.Client.PutBan(client.DryRun(ctx), long))(t); dry.Size != 5001 || len(succeeds(s.Client.Sources(ctx))(t)) != 0 {
		t.Fatalf("the dry run says %+v, or stored a list", dry)
	}
	first := succeeds(s.Client.PutBan(ctx, long))(t)
	// The range is split, so a copy of the ban has the list too, and must keep it as it is.
	succeeds(s.Client.Apply(ctx, api.Apply{Prune: true, Ranges: []api.Range{{Name: "game", Ports: api.Spans{{First: 100, Last: 104}}}, {Name: "b", Ports: api.Spans{{First: 105, Last: 109}}}}}))(t)
	long.From, long.For = sourcesOf(hosts(1, 5000)), api.Duration(time.Second)
	var view api.View
	events := follow(t, s.Client, &view)
	second := succeeds(s.Client.PutBan(ctx, long))(t)
	for e := range events {
		if view.Apply(e); len(e.Removed.Sources) > 0 {
			break
		}
	}
	if first.Source == second.Source || len(view.Sources) != 1 || !view.Sources[view.Bans["list-b"].Source].Networks.Equal(hosts(0, 5000)) {
		t.Fatalf("after the ban has run out, there are %d lists and the bans %+v", len(view.Sources), view.Bans)
	}
	succeeds(0, s.Client.RemoveBan(ctx, "list-b"))(t)
	if left := succeeds(s.Client.Sources(ctx))(t); len(left) != 0 {
		t.Fatalf("%+v is left", left)
	}
}

func TestStoredPartsAreMergedOnceNoAgentIsOld(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	servertest.StartWith(t, servertest.Options{Store: s.Store})
	s.AddNode(t, "n1", "10.0.0.1")
	s.Heartbeat(t, "n1", api.Heartbeat{})
	all := hosts(0, 20000)
	var stored ledger.Txn
	for i, from := range slices.Collect(slices.Chunk(sourcesOf(all), api.MaxSources)) {
		b := api.Ban{Name: "list", From: from}
		if i > 0 {
			b.Name = fmt.Sprint("list.part", i+1)
		}
		stored.Writes = append(stored.Writes, ledger.Record{Key: ledger.Key{Kind: ledger.KindBan, Name: b.Name}, Value: succeeds(json.Marshal(b))(t)})
	}
	succeeds(s.Store.Commit(ctx, nil, stored))(t)
	_, err := s.Client.PutBan(ctx, api.Ban{Name: "new", From: sourcesOf(all)})
	refusedWith(t, err, "node n1 is too old")
	time.Sleep(1200 * time.Millisecond) // two sweeps
	var view api.View
	events := follow(t, s.Client, &view)
	if len(view.Bans) != 5 {
		t.Fatalf("there are %d bans while an old agent runs", len(view.Bans))
	}
	s.Heartbeat(t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Protocol: api.SourcesProtocol}})
	for len(view.Bans) > 1 {
		view.Apply(<-events)
		var banned api.NetworkSet
		for _, b := range view.Bans {
			banned = banned.With(slices.AppendSeq(api.Networks(b.From), view.Sources[b.Source].Networks.All()), nil)
		}
		if !banned.Equal(all) {
			t.Fatalf("for a moment, %d of %d networks are banned", banned.Len(), all.Len())
		}
	}
	if view.Bans["list"].Source == "" {
		t.Fatalf("the merge has left %+v", view.Bans)
	}
}
