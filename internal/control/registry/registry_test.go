package registry_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// hooked is a real store whose commits and watch a test can interfere with.
type hooked struct {
	*store.Store
	// onCommit, if set, runs in place of a commit, and is given the real one.
	onCommit atomic.Pointer[func(real func() (store.Outcome, error)) (store.Outcome, error)]
	// lag is held to keep the watch from delivering.
	lag sync.Mutex
	// compacted makes the watch fail once, as after a compaction.
	compacted atomic.Bool
}

func (h *hooked) Commit(ctx context.Context, shared []ledger.Condition, parts ...ledger.Txn) (store.Outcome, error) {
	commit := func() (store.Outcome, error) { return h.Store.Commit(ctx, shared, parts...) }
	if hook := h.onCommit.Load(); hook != nil {
		return (*hook)(commit)
	}
	return commit()
}

func (h *hooked) Watch(ctx context.Context, after int64, each func([]ledger.Record) error) error {
	return h.Store.Watch(ctx, after, func(commit []ledger.Record) error {
		h.lag.Lock()
		defer h.lag.Unlock()
		if h.compacted.Swap(false) {
			return store.ErrCompacted
		}
		return each(commit)
	})
}

func (h *hooked) hook(f func(real func() (store.Outcome, error)) (store.Outcome, error)) {
	h.onCommit.Store(&f)
}

// start runs a server with the range default and the node n1.
func start(t *testing.T, ports string, cfg registry.Config) (*servertest.Server, *hooked) {
	t.Parallel()
	h := &hooked{Store: servertest.OpenStore(t)}
	s := servertest.StartWith(t, servertest.Options{Store: h, Registry: cfg})
	s.AddRange(t, "default", ports)
	s.AddNode(t, "n1", "10.0.0.1")
	return s, h
}

func admin() api.Token { return api.Token{Name: api.AdminToken, Role: api.RoleAdmin} }

func claimOn(node, name string) api.Claim {
	return api.Claim{Name: name, Node: node, Ports: []api.Port{{Name: "p"}}}
}

func mustClaim(t *testing.T, s *servertest.Server, c api.Claim) api.Claim {
	t.Helper()
	c, err := s.Client.PutClaim(t.Context(), c)
	must(t, err)
	return c
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAClaimWhoseReplyWasLostIsMadeOnce(t *testing.T) {
	s, h := start(t, "7000-7099", registry.Config{})
	h.hook(func(commit func() (store.Outcome, error)) (store.Outcome, error) {
		h.onCommit.Store(nil)
		_, err := commit()
		return store.Outcome{}, errors.Join(err, errors.New("the reply was lost"))
	})
	c, created, err := s.Registry.PutClaim(t.Context(), admin(), claimOn("n1", "a"))
	if err != nil || !created || c.Ports[0].HostPort != 7000 {
		t.Fatalf("got %+v, created %t, %v", c, created, err)
	}
}

func TestWithoutAnyReplyTheOutcomeIsUnknown(t *testing.T) {
	s, h := start(t, "7000-7099", registry.Config{})
	impatient := servertest.StartWith(t, servertest.Options{Store: h, Registry: registry.Config{Patience: time.Second}})
	h.hook(func(func() (store.Outcome, error)) (store.Outcome, error) {
		return store.Outcome{}, errors.New("no reply")
	})
	if _, _, err := impatient.Registry.PutClaim(t.Context(), admin(), claimOn("n1", "a")); api.CodeOf(err) != api.CodeOutcomeUnknown {
		t.Errorf("got %v", err)
	}
	h.onCommit.Store(nil)
	mustClaim(t, s, claimOn("n1", "a"))
}

func TestAStaleMirrorGivesNoAnswerOfItsOwn(t *testing.T) {
	stale, h := start(t, "7000", registry.Config{})
	other := servertest.StartWith(t, servertest.Options{Store: h.Store})
	old := mustClaim(t, stale, claimOn("n1", "a"))
	h.lag.Lock()
	must(t, other.Client.Release(t.Context(), "a", old.UID))
	time.AfterFunc(200*time.Millisecond, h.lag.Unlock)
	// The mirror still says "already yours".
	if again := mustClaim(t, stale, claimOn("n1", "a")); again.UID == old.UID {
		t.Error("a released claim was confirmed")
	}
	h.lag.Lock()
	must(t, other.Client.Release(t.Context(), "a", ""))
	time.AfterFunc(200*time.Millisecond, h.lag.Unlock)
	mustClaim(t, stale, claimOn("n1", "b")) // and now it says "full"
}

func TestABusyServerDoesNotShutOutASlowOne(t *testing.T) {
	slow, h := start(t, "7000-7099", registry.Config{})
	busy := servertest.StartWith(t, servertest.Options{Store: h.Store})
	busy.AddNode(t, "n2", "10.0.0.2")
	// The busy server commits between each decision of the slow one and its commit.
	var turns atomic.Int64
	h.hook(func(commit func() (store.Outcome, error)) (store.Outcome, error) {
		err := busy.Registry.Sync(t.Context())
		if err == nil {
			_, _, err = busy.Registry.PutClaim(t.Context(), admin(), claimOn("n2", fmt.Sprint("busy", turns.Add(1))))
		}
		if err != nil {
			return store.Outcome{}, err
		}
		return commit()
	})
	mustClaim(t, slow, claimOn("n1", "slow"))
}

func TestAShrinkUnderRacingClaimsLeavesNoneOutside(t *testing.T) {
	a, h := start(t, "7000-7019", registry.Config{})
	b := servertest.StartWith(t, servertest.Options{Store: h.Store})
	ctx, stop := context.WithCancel(t.Context())
	var racers sync.WaitGroup
	defer racers.Wait()
	defer stop()
	// The racers hold still while the test looks, or it would miss a claim outside.
	var looking sync.RWMutex
	for i := range 3 {
		racers.Go(func() {
			for ctx.Err() == nil {
				name := fmt.Sprint("c", i)
				c := api.Claim{Name: name, Node: "n1", Ports: []api.Port{{Name: "p", Range: "default", HostPort: api.HostPort(7000 + i)}}}
				_, _, _ = b.Registry.PutClaim(ctx, admin(), c)
				looking.RLock()
				_ = b.Registry.Release(ctx, admin(), name, "")
				looking.RUnlock()
				time.Sleep(time.Duration(5+i) * time.Millisecond)
			}
		})
	}
	shrunk, refused := 0, 0
	for deadline := time.Now().Add(lab.Patience); shrunk < 10 || refused < 10; {
		if time.Now().After(deadline) {
			t.Fatalf("%d shrinks went through and %d were refused; too few of one to show anything", shrunk, refused)
		}
		looking.Lock()
		_, err := a.Client.PutRange(ctx, api.Range{Name: "default", Ports: api.Spans{{First: 7010, Last: 7019}}})
		claims, listErr := a.Client.Claims(ctx, api.ClaimFilter{})
		looking.Unlock()
		must(t, listErr)
		if api.CodeOf(err) == api.CodeRangeInUse {
			refused++
		} else if shrunk++; err != nil || len(claims) > 0 {
			t.Fatalf("the shrink gave %v, and left %+v", err, claims)
		}
		a.AddRange(t, "default", "7000-7019")
		time.Sleep(time.Duration(shrunk+refused) % 9 * time.Millisecond)
	}
}

func TestReservationsRaceClaimsSafely(t *testing.T) {
	a, h := start(t, "7000-7059", registry.Config{})
	b := servertest.StartWith(t, servertest.Options{Store: h.Store})
	numbers := make(chan api.HostPort, 40)
	var racers sync.WaitGroup
	racers.Go(func() {
		for i := range 20 {
			if r, err := a.Client.Reserve(t.Context(), api.Reservation{Name: fmt.Sprint("r", i), Range: "default"}); err == nil {
				numbers <- r.HostPort
			}
		}
	})
	for i := range 20 {
		numbers <- mustClaim(t, b, claimOn("n1", fmt.Sprint("c", i))).Ports[0].HostPort
	}
	racers.Wait()
	close(numbers)
	seen := map[api.HostPort]bool{}
	for n := range numbers {
		seen[n] = true
	}
	if len(seen) != 40 {
		t.Errorf("40 requests got %d different numbers", len(seen))
	}
}

func TestSeveralReservationsTakeOneCommitUnlessTheyLoseARace(t *testing.T) {
	a, h := start(t, "7000-7059", registry.Config{})
	b := servertest.StartWith(t, servertest.Options{Store: h.Store})
	pair := func(name string) []api.Reservation {
		return []api.Reservation{{Name: name + "1", Range: "default"}, {Name: name + "2", Range: "default"}}
	}
	// The servers' own commits may come in between, so it is enough that this happens at all.
	round := 0
	lab.Eventually(t, "one commit", func() error {
		round++
		before := a.Position(t).Revision
		made, err := a.Client.ReserveAll(t.Context(), pair(fmt.Sprint("r", round, "-")))
		must(t, err)
		commits := a.Position(t).Revision - before
		for _, r := range made {
			must(t, a.Client.Unreserve(t.Context(), r.Name))
		}
		if commits != 1 {
			return fmt.Errorf("they took %d", commits)
		}
		return nil
	})

	var once sync.Once
	var racer api.Claim
	var racerErr error
	h.hook(func(commit func() (store.Outcome, error)) (store.Outcome, error) {
		once.Do(func() { racer, racerErr = b.Client.PutClaim(t.Context(), claimOn("n1", "racer")) })
		return commit()
	})
	made, err := a.Client.ReserveAll(t.Context(), pair("raced"))
	must(t, errors.Join(err, racerErr))
	if got := fmt.Sprint(racer.Ports[0].HostPort, made[0].HostPort, made[1].HostPort); got != "7000 7001 7002" {
		t.Errorf("the claim and the reservations got %s", got)
	}
}

func TestAFullQueueRefusesAtOnce(t *testing.T) {
	s, h := start(t, "7000-7099", registry.Config{MaxQueue: 1})
	entered, resume := make(chan struct{}), make(chan struct{})
	h.hook(func(commit func() (store.Outcome, error)) (store.Outcome, error) {
		h.onCommit.Store(nil)
		close(entered)
		<-resume
		return commit()
	})
	first := make(chan error)
	go func() {
		_, _, err := s.Registry.PutClaim(t.Context(), admin(), claimOn("n1", "a"))
		first <- err
	}()
	<-entered
	if _, _, err := s.Registry.PutClaim(t.Context(), admin(), claimOn("n1", "b")); api.CodeOf(err) != api.CodeUnavailable {
		t.Errorf("got %v", err)
	}
	close(resume)
	must(t, <-first)
}

func TestAClaimWithATTLExpires(t *testing.T) {
	s, _ := start(t, "7000-7099", registry.Config{})
	brief := claimOn("n1", "brief")
	brief.TTL = api.MinTTL
	mustClaim(t, s, brief)
	mustClaim(t, s, claimOn("n1", "lasting"))
	lab.Eventually(t, "only the claim without a ttl is left", func() error {
		if claims, err := s.Client.Claims(t.Context(), api.ClaimFilter{}); err != nil || len(claims) != 1 || claims[0].Name != "lasting" {
			return fmt.Errorf("%+v, %w", claims, err)
		}
		return nil
	})
}

func TestRemovingANodeFreesItsClaims(t *testing.T) {
	s, _ := start(t, "7000-7499", registry.Config{})
	s.AddNode(t, "n2", "10.0.0.2")
	mustClaim(t, s, claimOn("n2", "other"))
	var claimers sync.WaitGroup
	for i := range 200 {
		claimers.Go(func() { _, _, _ = s.Registry.PutClaim(t.Context(), admin(), claimOn("n1", fmt.Sprint("c", i))) })
	}
	claimers.Wait()
	if usage, err := s.Client.Usage(t.Context(), "n1"); err != nil || usage[0].Used != 200 {
		t.Fatalf("200 claims at once gave %+v, %v", usage, err)
	}
	must(t, s.Client.DeleteNode(t.Context(), "n1"))
	if claims, err := s.Client.Claims(t.Context(), api.ClaimFilter{}); err != nil || len(claims) != 1 {
		t.Errorf("left %d claims, %v", len(claims), err)
	}
}

func TestDataThatCannotBeReadStopsTheServer(t *testing.T) {
	for want, record := range map[string]ledger.Record{
		"reads up to format": ledger.Epoch{ID: "x", Format: ledger.Format + 1}.Record(),
		"record claims/a":    {Key: ledger.Key{Kind: ledger.KindClaim, Name: "a"}, Value: []byte("\xff")},
	} {
		st := servertest.OpenStore(t)
		_, err := st.Commit(t.Context(), nil, ledger.Txn{Writes: []ledger.Record{record}})
		must(t, err)
		if err := registry.New(st, registry.Config{}).Run(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestASilentNodeKeepsItsPortsAndIsWithdrawnByEveryServer(t *testing.T) {
	cfg := registry.Config{SilentAfter: 2 * time.Second}
	a, h := start(t, "7000-7099", cfg)
	b := servertest.StartWith(t, servertest.Options{Store: h.Store, Registry: cfg})
	a.AddNode(t, "n2", "10.0.0.2")
	a.AddNode(t, "n3", "10.0.0.3")
	mustClaim(t, a, claimOn("n1", "a"))
	awaitSilent := func(want string, beating ...string) {
		lab.Eventually(t, "the silent nodes are "+want, func() error {
			for _, node := range beating {
				a.Heartbeat(t, node, api.Heartbeat{})
			}
			nodes, err := b.Client.Nodes(t.Context())
			silent := ""
			for _, n := range nodes {
				if n.Status.Silent || n.Status.LastHeard.IsZero() {
					silent += n.Name
				}
			}
			if err != nil || silent != want {
				return fmt.Errorf("%q, %w", silent, err)
			}
			return nil
		})
	}
	awaitSilent("", "n1", "n2", "n3")
	awaitSilent("n1", "n2", "n3")
	if c := mustClaim(t, b, claimOn("n1", "b")); c.Ports[0].HostPort != 7001 {
		t.Errorf("the silent node's port was given away: %+v", c)
	}
	awaitSilent("", "n1", "n2", "n3")
}
