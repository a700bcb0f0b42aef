package reconcile_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPutKeepsAClaimUnlessWhatCannotChangeDiffers(t *testing.T) {
	s := servertest.Start(t)
	s.AddRange(t, "default", "7000-7099")
	s.AddRange(t, "other", "8000-8099")
	s.AddNode(t, "n1", "10.0.0.1")
	s.AddNode(t, "n2", "10.0.0.2")
	for name, c := range map[string]struct {
		edit func(*api.Claim)
		kept bool
	}{
		"labels":      {func(c *api.Claim) { c.Labels = api.Labels{"v": "2"} }, true},
		"readiness":   {func(c *api.Claim) { c.Ready = new(false) }, true},
		"target":      {func(c *api.Claim) { c.TargetAddress = netip.MustParseAddr("10.9.0.1") }, true},
		"node":        {func(c *api.Claim) { c.Node = "n2" }, false},
		"service":     {func(c *api.Claim) { c.Service = "web" }, false},
		"range":       {func(c *api.Claim) { c.Ports[0].Range = "other" }, false},
		"protocol":    {func(c *api.Claim) { c.Ports[0].Protocol = api.UDP }, false},
		"target-port": {func(c *api.Claim) { c.Ports[0].TargetPort = 81 }, false},
		"twin-port":   {func(c *api.Claim) { c.Ports[0].TwinPort = 23000 }, false},
	} {
		t.Run(name, func(t *testing.T) {
			put := func(old api.Claim, edit func(*api.Claim)) api.Claim {
				want := api.Claim{Name: name, Node: "n1", Ports: []api.Port{{Name: "p", TargetPort: 80}}}
				edit(&want)
				want, err := want.Normalize()
				must(t, err)
				got, err := reconcile.Put(t.Context(), s.Client, old, want)
				must(t, err)
				return got
			}
			old := put(api.Claim{}, func(*api.Claim) {})
			got := put(old, c.edit)
			edited := got
			edited.Ports = slices.Clone(got.Ports)
			if c.edit(&edited); fmt.Sprint(edited.Node, edited.Service, edited.Labels, edited.IsReady(), edited.TargetAddress, edited.Ports) !=
				fmt.Sprint(got.Node, got.Service, got.Labels, got.IsReady(), got.TargetAddress, got.Ports) {
				t.Errorf("the change is missing from %+v", got)
			}
			if (got.UID == old.UID) != c.kept {
				t.Errorf("the uid went from %s to %s", old.UID, got.UID)
			}
			// Without a client, any call would panic.
			if again, err := reconcile.Put(t.Context(), nil, got, got); err != nil || again.UID != got.UID {
				t.Errorf("with nothing to change: got %+v, %v", again, err)
			}
		})
	}
}

func TestPutDoesNotUpdateASuccessor(t *testing.T) {
	s := servertest.Start(t)
	s.AddNode(t, "n1", "10.0.0.1")
	want, err := api.Claim{Name: "a", Node: "n1", Ports: []api.Port{{HostPort: 80}}}.Normalize()
	must(t, err)
	old, err := s.Client.PutClaim(t.Context(), want)
	must(t, err)
	must(t, s.Client.Release(t.Context(), "a", old.UID))
	_, err = s.Client.PutClaim(t.Context(), want)
	must(t, err)
	want.Ready = new(false)
	if _, err := reconcile.Put(t.Context(), s.Client, old, want); api.CodeOf(err) != api.CodeClaimConflict || !reconcile.Refused(err) {
		t.Errorf("got %v", err)
	}
}

func TestAnOutageIsNoRefusal(t *testing.T) {
	for _, err := range []error{nil, errors.New("no route"), api.Errorf(api.CodeUnavailable, "down"), api.Errorf(api.CodeOutcomeUnknown, "lost"), api.Errorf(api.CodeUnauthenticated, "who")} {
		if reconcile.Refused(err) {
			t.Errorf("%v counts as a refusal", err)
		}
	}
}

func TestFindChangesOnlyTheAdaptersOwnNodes(t *testing.T) {
	s, mark := servertest.Start(t), api.Labels{"berth.test": "ours"}
	s.AddNode(t, "foreign", "10.0.0.1")
	s.AddNode(t, "by-hand", "10.0.0.2")
	s.AddNode(t, "with-agent", "10.0.0.2")
	s.Heartbeat(t, "with-agent", api.Heartbeat{})
	for _, c := range []struct{ host, address, want string }{
		{"by-hand", "10.0.0.2", "with-agent 10.0.0.2"},
		{"unknown", "10.0.0.1", "foreign 10.0.0.1"},
		{"foreign", "10.0.0.7", "foreign 10.0.0.1"},
		{"new", "10.0.0.8", "new 10.0.0.8"},
		{"new", "10.0.0.9", "new 10.0.0.9"},
	} {
		nodes, err := reconcile.ListNodes(t.Context(), s.Client, mark)
		must(t, err)
		found, err := nodes.Find(t.Context(), c.host, []netip.Addr{netip.MustParseAddr(c.address)})
		must(t, err)
		stored, err := s.Client.Node(t.Context(), found.Name)
		must(t, err)
		if got := fmt.Sprint(stored.Name, " ", stored.Address); got != c.want {
			t.Errorf("host %s at %s is node %s, want %s", c.host, c.address, got, c.want)
		}
	}
}

// Between an agent's report and its first heartbeat, its node looks like one without an agent.
func TestAnAdaptersReportGivesUpNoKeptRange(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	_, err := s.Client.Report(ctx, "n1", api.Report{
		ID: "lost", Epoch: "another", Revision: 9, Node: &api.Node{Address: netip.MustParseAddr("10.0.0.1")},
		KeptRanges: []api.KeptRange{{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}}},
	})
	must(t, err)
	nodes, err := reconcile.ListNodes(ctx, s.ClientFor(t, s.Token(t, api.Token{Name: "sync", Role: api.RoleAdapter})), api.Labels{"berth.test": "ours"})
	must(t, err)
	_, err = nodes.Find(ctx, "n1", nil)
	must(t, err)
	must(t, nodes.Report(ctx, api.ManagedByNomad))
	if n, err := s.Client.Node(ctx, "n1"); err != nil || len(n.Status.KeptRanges) != 1 {
		t.Errorf("got %+v, %v", n.Status, err)
	}
}

func TestAProblemThatLastsIsNewOnce(t *testing.T) {
	var first, second reconcile.Problems[string]
	first.Addf("job", "port %d", 1)
	second.Addf("job", "port %d", 1)
	second.Retryf("other", "port %d", 1)
	if got := maps.Collect(first.NewSince(nil)); len(got) != 1 || !first.Settled() {
		t.Errorf("the first pass has %v", got)
	}
	if got := maps.Collect(second.NewSince(&first)); !maps.Equal(got, map[string]string{"other": "port 1"}) || second.Settled() {
		t.Errorf("the second pass has %v", got)
	}
}

func TestOnlyLabelsForProxiesAreCopied(t *testing.T) {
	got := reconcile.ProxyLabels(api.Labels{"Traefik.enable": "true", "berth.host": "a", "traefik_password": "secret", "DCOS_OPTIONS": "secret"})
	if !maps.Equal(got, api.Labels{"Traefik.enable": "true", "berth.host": "a"}) {
		t.Errorf("got %v", got)
	}
}

// steered is a running loop that never polls. Each of its passes waits for a result from the test.
type steered struct {
	*servertest.Server
	results chan error
	events  chan struct{}
	ended   chan error
}

func steer(t *testing.T, role api.Role) steered {
	s := steered{servertest.Start(t), make(chan error), make(chan struct{}), make(chan error, 1)}
	loop := reconcile.Loop{
		System: "Nomad", Name: "sync", Berth: s.ClientFor(t, s.Token(t, api.Token{Name: "sync", Role: role})), Poll: time.Hour, Log: slog.New(slog.DiscardHandler),
		Pass: func(ctx context.Context) (bool, error) {
			select {
			case err := <-s.results:
				return true, err
			case <-ctx.Done():
				return false, ctx.Err()
			}
		},
		Events: func(ctx context.Context, _, changed func()) error {
			for {
				select {
				case <-s.events:
					changed()
				case <-ctx.Done():
					return nil
				}
			}
		},
	}
	go func() { s.ended <- loop.Run(t.Context()) }()
	return s
}

// pass gives a pass its result, waits until the servers have heard of that, and sends the next event.
func (s steered) pass(t *testing.T, result error, problem string) {
	t.Helper()
	select {
	case s.results <- result:
	case err := <-s.ended:
		t.Fatalf("the loop ended with %v", err)
	}
	lab.Eventually(t, "the adapter's report", func() error {
		adapters, err := s.Client.Adapters(t.Context())
		if err == nil && (len(adapters) != 1 || adapters[0].Problem != problem) {
			err = fmt.Errorf("it is %+v", adapters)
		}
		return err
	})
	s.events <- struct{}{}
}

func TestALoopThatHasWorkedOutlastsFailuresAndTellsOfThem(t *testing.T) {
	s := steer(t, api.RoleAdapter)
	s.pass(t, errors.New("no leader"), "no leader")
	s.pass(t, nil, "")
	s.pass(t, api.Errorf(api.CodeUnauthenticated, "the token was lost"), "the token was lost")
	s.pass(t, nil, "")
}

func TestALoopEndsIfItsTokenNeverWorked(t *testing.T) {
	if err := <-steer(t, api.RoleReader).ended; api.CodeOf(err) != api.CodeForbidden {
		t.Errorf("with a reader's token: got %v", err)
	}
	s := steer(t, api.RoleAdapter)
	s.results <- api.Errorf(api.CodeUnauthenticated, "the token is unknown")
	if err := <-s.ended; api.CodeOf(err) != api.CodeUnauthenticated {
		t.Errorf("with an unknown token: got %v", err)
	}
}
