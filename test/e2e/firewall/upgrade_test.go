//go:build e2e && linux

package firewall_test

import (
	"context"
	"fmt"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/wait"
)

const silentAfter = 6 * time.Second

// upgrade is a deployment that begins with the latest release. Until the test ends,
// nobody forbidden may get in, and no packet or endpoint may be lost.
type upgrade struct {
	*deployment
	released, current string
	server, agent     *lab.Process
}

func startReleased(t *testing.T) *upgrade {
	source, found := lab.ReleasedSource(t)
	if !found {
		t.Skip("the release cannot be built")
	}
	u := &upgrade{deployment: newDeployment(t), released: lab.BuildFrom(t, source, "./cmd/berth")}
	u.current, u.berth, u.serverFlags = u.berth, u.released, []string{"--silent-after", silentAfter.String()}
	u.server, u.agent = u.start(standardRanges())
	serve(u.container(2), 80)
	u.says("claim direct --node n1 --service web --port p,host=7100,protocol=udp --port game,host=7000", "")
	u.says("claim box --node n1 --port p,host=7101,target=80 --target-address 10.244.0.2", "")
	u.says("ban 198.51.100.2 --wait", "")
	serve(u.node, 7000, 7100, 7110, 7111, 7199)

	for _, target := range []string{"udp 10.1.0.1:7100", "tcp 10.1.0.1:7101", "tcp 10.1.0.1:7000"} {
		flow := u.connect(u.office, target)
		u.throughout(func(context.Context) error { return losesNothing(flow) })
	}
	// The outside is banned from 7000, and not allowed at the others. Nobody claims 7199.
	for from, targets := range map[*lab.Host][]string{
		u.outside: {"udp 10.1.0.1:7100", "tcp 10.1.0.1:7101", "tcp 10.1.0.1:7110", "tcp 10.1.0.1:7111", "tcp 10.1.0.1:7000"},
		u.office:  {"tcp 10.1.0.1:7199"},
	} {
		for _, target := range targets {
			u.throughout(func(context.Context) error { return knocks(from, target) })
		}
	}
	u.throughout(func(ctx context.Context) error {
		// A server that is away gives an error, on which proxies keep their routes.
		if web, err := u.api.Service(ctx, "web", client.ServiceOptions{}); err == nil && len(web.Endpoints) != 2 {
			return fmt.Errorf("an endpoint was withdrawn: %+v", web)
		}
		return nil
	})
	return u
}

// throughout repeats a check until the test ends.
func (u *upgrade) throughout(check func(context.Context) error) {
	var checking sync.WaitGroup
	u.t.Cleanup(checking.Wait)
	checking.Go(func() {
		for ctx := u.t.Context(); wait.For(ctx, 10*time.Millisecond); {
			if err := check(ctx); err != nil {
				u.t.Error(err)
				return
			}
		}
	})
}

// losesNothing sends once. It waits long, so that only a lost packet fails it, and no busy machine.
func losesNothing(flow net.Conn) error {
	_ = flow.SetDeadline(time.Now().Add(10 * time.Second))
	_, err := flow.Write([]byte("ping\n"))
	if err == nil {
		_, err = flow.Read(make([]byte, 100))
	}
	return err
}

// knocks makes a call that nobody may answer.
func knocks(from *lab.Host, target string) error {
	if answer, err := ask(from, target); err == nil {
		return fmt.Errorf("%s reached %s: %q", from.Name, target, answer)
	}
	return nil
}

// confirms checks that a new claim opens, and that the agent is not taken for silent.
func (u *upgrade) confirms(port api.HostPort) {
	u.t.Helper()
	c := u.put(claim(fmt.Sprint("c", port), "", api.Port{HostPort: port}))
	time.Sleep(silentAfter + time.Second)
	for _, name := range []string{c.Name, "direct", "box"} {
		waited, err := u.api.Wait(u.t.Context(), api.Wait{Claim: name, For: api.Duration(lab.Patience / 2)})
		must(u.t, err)
		must(u.t, waited.Err())
	}
	u.answers(u.office, "node", fmt.Sprint("tcp 10.1.0.1:", port))
	u.awaitNode("the node to have lost nothing", func(s api.NodeStatus) bool { return !s.Recovering && len(s.KeptRanges) == 0 && s.KeptBans == "" })
}

func TestAnUpgradeFromTheReleaseOpensAndLosesNothing(t *testing.T) {
	t.Parallel()
	u := startReleased(t)
	u.berth = u.current
	u.server.Stop()
	u.server = u.startServer()
	u.server.Await("raising the data's format")
	u.confirms(7110)

	u.agent.Stop()
	u.agent = u.startAgent()
	u.agent.Await("(?s)applied the saved state.*agent ready")
	u.confirms(7111)
	u.release("c7110")
	u.closes(u.office, "tcp 10.1.0.1:7110")

	u.server.Stop()
	u.berth = u.released
	older := u.launchServer()
	if older.Await("the data has format 2, and this release of Berth reads up to format 1"); older.Wait() == 0 {
		t.Error("the released server refused the data with status 0")
	}
	u.berth = u.current
	u.startServer()
	u.says("claims", `(?s)box.*c7111.*direct`)
}

func TestAnAgentThatIsUpgradedFirstSaysSoAndKeepsItsRules(t *testing.T) {
	t.Parallel()
	u := startReleased(t)
	u.berth = u.current
	u.agent.Stop()
	u.agent = u.startAgent()
	u.agent.Await("upgrade the servers before the agents")
	u.answers(u.office, "container2", "tcp 10.1.0.1:7101")

	u.server.Stop()
	u.startServer()
	u.agent.Await("agent ready")
	u.confirms(7110)
}
