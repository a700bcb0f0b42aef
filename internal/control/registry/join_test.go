package registry_test

import (
	"errors"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func joinAs(id, address string) api.Join {
	return api.Join{Node: api.Node{Name: "n1", Address: netip.MustParseAddr(address)}, Agent: api.AgentIdentity{ID: id, Host: "host-" + id}}
}

func TestANodeHasOneAgent(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	joins := func(j api.Join) bool {
		reply, err := s.Client.Join(t.Context(), j)
		must(t, err)
		return reply.Joined
	}
	refused := func(what string, err error) {
		t.Helper()
		if api.CodeOf(err) != api.CodeExists {
			t.Errorf("%s gave %v", what, err)
		}
	}
	if !joins(joinAs("first", "10.0.0.1")) {
		t.Fatal("the first agent has to wait")
	}
	_, err := s.Client.Heartbeat(t.Context(), "n1", api.Heartbeat{Agent: "first"})
	must(t, err)

	second := joinAs("second", "10.0.0.2")
	if joins(second) {
		t.Error("a second agent joined at once")
	}
	second.Waited = api.Duration(time.Minute)
	_, err = s.Client.Join(t.Context(), second)
	refused("joining after the first was heard again", err)
	_, err = s.Client.Heartbeat(t.Context(), "n1", api.Heartbeat{Agent: "second"})
	refused("the second's heartbeat", err)
	_, err = s.Client.Report(t.Context(), "n1", api.Report{ID: "r", Agent: "second", Epoch: "other"})
	refused("the second's report", err)

	restarted := joinAs("restarted", "10.0.0.1")
	restarted.Succeeds = "first"
	if !joins(restarted) {
		t.Error("a restarted agent has to wait")
	}
}

func TestAnotherAgentTakesOverFromASilentOne(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{SilentAfter: time.Second})
	_, err := s.Client.Join(t.Context(), joinAs("first", "10.0.0.1"))
	must(t, err)
	lab.Eventually(t, "the replacement to join", func() error {
		reply, err := s.Client.Join(t.Context(), joinAs("replacement", "10.0.0.2"))
		if err == nil && !reply.Joined {
			return errors.New(reply.Reason)
		}
		return err
	})
	if n, err := s.Client.Node(t.Context(), "n1"); err != nil || n.Address.String() != "10.0.0.2" {
		t.Errorf("the node is %+v, %v", n, err)
	}
}

func TestOnlyACopiedDataDirectoryFencesTheNodes(t *testing.T) {
	t.Parallel()
	original, copied := t.TempDir(), t.TempDir()
	serve := func(dir string, use func(*servertest.Server)) {
		data, err := store.Open(t.Context(), store.Embedded{Dir: dir})
		must(t, err)
		defer data.Close()
		s := servertest.StartWith(t, servertest.Options{Store: data})
		defer s.Stop()
		use(s)
	}
	wantFence := func(want bool) func(*servertest.Server) {
		return func(s *servertest.Server) {
			if n, err := s.Client.Node(t.Context(), "n1"); err != nil || n.Status.Recovering != want {
				t.Errorf("the node is %+v, %v; want recovering %t", n, err, want)
			}
		}
	}
	heartbeat := func(s *servertest.Server) {
		s.Heartbeat(t, "n1", api.Heartbeat{Position: s.Position(t)})
	}
	var last api.Position
	serve(original, func(s *servertest.Server) {
		s.AddNode(t, "n1", "10.0.0.1")
		heartbeat(s)
		s.Stop()
		head, err := s.Store.Head(t.Context())
		must(t, err)
		s.Registry.View(func(state *ledger.State) { last = state.Position(head) })
	})
	must(t, os.CopyFS(copied, os.DirFS(original)))
	serve(original, wantFence(false))
	serve(copied, func(s *servertest.Server) {
		// An agent that saw just one commit more than the copy has is ahead of it too.
		last.Revision++
		s.Heartbeat(t, "n1", api.Heartbeat{Position: last})
		wantFence(true)(s)
		heartbeat(s)
		wantFence(false)(s)
	})
}
