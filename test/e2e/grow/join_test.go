//go:build e2e && linux

package grow_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestAnInviteIsGoodOnceAndOnlyForWhatItSays(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, node, other := s.host(1), s.host(2), s.host(3)
	first.up("berth up -f berth.yaml --cluster")
	const spent = "used or revoked, or its time is over"

	line := first.invite("berth invite")
	other.refuses("berth up --join "+line[:len(line)-9], "cut short")
	other.refuses("berth up --join ''", "not an invite")
	other.refuses("berth up --as server --join "+line, "cannot make a server")
	other.refuses("berth up --node edge-1 --join "+line, "berth invite --node edge-1")
	// The servers check the kind too.
	forged, err := membership.ParseInvite(line)
	must(t, err)
	forged.Server = true
	other.refuses("berth up --join "+forged.Line(), "cannot make a server")
	other.refuses(fmt.Sprintf("BERTH_TOKEN=%s berth claims --server https://10.0.0.21:4782 --ca-file %s/cluster/ca.pem", forged.Secret, first.data()), "has role invite")
	forged.Pin = strings.ToLower(forged.Pin)
	other.refuses("berth up --as node --join "+forged.Line(), "not of the invite's cluster")
	// Root needs no token on the first host's loopback, but does where other hosts call.
	first.refuses("berth claims --server https://10.0.0.21:4782 --ca-file "+first.data()+"/cluster/ca.pem", "needs a token")

	node.write("invite", "\ufeff"+line[:60]+"\r\n"+line[60:]+"\r\n")
	node.write("own.yaml", "ranges: [{name: tools, ports: 7100-7199, allow: [any]}]")
	node.refuses("berth up --join-file invite -f own.yaml", "berth apply")
	node.up("berth up --join-file invite -f games.yaml")
	node.games()
	other.refuses("berth up --join "+line, spent)
	revoked := first.invite("berth invite")
	first.run("berth tokens revoke $(berth tokens | grep -o '^invite-[a-z0-9]*')")
	other.refuses("berth up --join "+revoked, spent)
	other.refuses("berth up --join "+first.invite("berth invite --for 1ms"), spent)

	// The one credential covers this node, and no other.
	node.run("berth claim db --port db,range=tools --wait; berth run --port web,range=tools -- true; berth doctor")
	if out := node.run("berth claims"); strings.Contains(out, "edge-1") || !strings.Contains(out, "db") {
		t.Errorf("the node sees:\n%s", out)
	}
	for _, command := range []string{"invite", "apply -f own.yaml", "claim far --node edge-1 --port x,range=tools", "release arena-1", "backup b"} {
		node.refuses("berth "+command, "token")
	}

	other.launch("berth agent --data agent --join " + first.invite("berth invite"))
	other.berth.Await("agent ready")
	other.berth.Stop()
	other.launch("berth agent --data agent")
	other.run("berth claim cache --port redis,range=tools --wait")
	first.run("berth nodes remove edge-3 --force")
	other.berth.Await("do not know this host's credential")
}

func TestAJoinThatIsCutOffCanBeRepeated(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(1, "")
	for n := 2; n <= 3; n++ {
		h := s.host(n)
		command := "berth up --join " + hosts[0].invite("berth invite --as server")
		// The kills fall on every step, from the first call to the vote.
		for after := time.Millisecond; after < time.Second; after += after/3 + time.Millisecond {
			h.launch(command)
			time.Sleep(after)
			select {
			case <-h.berth.Done():
				t.Fatalf("the join failed after the kill at %s", after)
			default:
			}
			h.berth.Kill()
		}
		h.up(command)
		hosts = append(hosts, h)
		h.awaitServers(hosts...)
	}
}

func TestAServerThatCannotBeReachedGetsNoVote(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, h, nft := s.grow(1, "")[0], s.host(2), lab.Peer(t, "nft")
	h.Run(nft, "add table ip fw; add chain ip fw in { type filter hook input priority 0; }; add rule ip fw in tcp dport 4783 reject with tcp reset")
	h.up("berth up --join " + first.invite("berth invite --as server"))
	h.berth.Await("cannot reach the new one.*4782 to 4784")
	first.awaitServers(first)

	// Now it is added, but cannot fetch the data, and is then switched off.
	h.Run(nft, "flush chain ip fw in; add rule ip fw in tcp sport 4783 drop")
	first.await("berth servers", "learner")
	h.berth.Kill()
	first.run("berth claim meanwhile --port x,range=tools")
	first.awaitServers(first)

	h.Run(nft, "delete table ip fw")
	h.up("berth up")
	first.awaitServers(first, h)
}

func TestASingleHostBringsItsClaimsAlong(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, h := s.grow(1, "")[0], s.host(2)
	h.up("berth up -f berth.yaml")
	h.run("berth claim db --port db,host=7160 --wait")
	command := "berth up -f games.yaml --join " + first.invite("berth invite")
	h.refuses(command, "stop it, and then join")
	h.berth.Stop()
	h.up(command)
	h.games()
	first.await("berth claims", `^db +edge-2 .*7160`)
}
