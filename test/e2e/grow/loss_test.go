//go:build e2e && linux

package grow_test

import (
	"errors"
	"os"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestServersAreRemovedOnlyWithinTheQuorum(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(3, "-f games.yaml")
	first, second, third, node := hosts[0], hosts[1], hosts[2], s.host(4)
	node.up("berth up --join " + first.invite("berth invite"))
	defer first.play()()

	first.refuses("berth servers recover", "the quorum is not lost")
	first.refuses("berth nodes remove edge-3", "berth servers remove edge-3")
	third.berth.Kill()
	first.await("berth servers", `^edge-3 .* away`)
	first.refuses("berth servers remove edge-2", "no quorum")
	first.refuses("berth tls replace-ca", "server edge-3 is away")
	first.await("berth claims >/dev/null && berth servers remove edge-3", "removed")
	// The third returns to servers that trust its certificate no more.
	first.run("berth tls replace-ca")
	third.up("berth up -f games.yaml")
	third.berth.Await("goes on as a node")
	third.run("berth claim late --port x,range=tools --wait")

	// The node was invited to the first host, and follows the servers that are left.
	first.run("berth servers remove edge-1")
	first.berth.Await("goes on as a node")
	second.awaitServers(second)
	second.refuses("berth servers remove edge-2", "no quorum")
	node.await(`cat "$BERTH_RUN_DIR"/cluster/servers`, `\Ahttps://10.0.0.22:4782\n\z`)
	node.run("berth claim moved --port x,range=tools --wait")
	first.run("berth claim own --port x,range=tools --wait")
	first.refuses("sed -i s/27099/27199/ berth.yaml; berth reload", "berth apply on a server")
	first.refuses("berth servers recover", "no server runs on this host")
}

func TestOneSurvivorBecomesAClusterAgain(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(3, "-f games.yaml")
	survivor, node := hosts[2], s.host(4)
	node.up("berth up -f games.yaml --join " + survivor.invite("berth invite"))
	s.besiege(survivor, node)
	held := map[*host][]api.Claim{survivor: survivor.games(), node: node.games()}
	hosts[0].berth.Kill()
	hosts[1].berth.Kill()

	for h, claims := range held {
		h.crash()
		h.launch("berth up -f games.yaml")
		lab.Eventually(t, h.Name+" to start its games with no server", func() error {
			if !h.serves(claims) {
				return errors.New("they do not answer")
			}
			return nil
		})
	}
	survivor.await("berth servers", "no leader")
	leaveSurvivor, leaveNode := survivor.playOn(held[survivor]), node.playOn(held[node])
	survivor.run("berth servers recover")
	node.await("berth claim new --port x,range=tools --wait", "new")
	hosts[0].up("berth up -f berth.yaml")
	hosts[0].berth.Await("goes on as a node")
	hosts[0].games()

	hosts[1].up("berth up -f games.yaml")
	hosts[1].berth.Await("goes on as a node")
	hosts[1].berth.Stop()
	hosts[1].up("berth up -f games.yaml --join " + survivor.invite("berth invite --as server"))
	survivor.awaitServers(survivor, hosts[1])
	leaveSurvivor()
	leaveNode()
}

func TestABackupIsRestoredIntoRunningServers(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(3, "-f games.yaml")
	first, node := hosts[0], s.host(4)
	node.up("berth up --join " + first.invite("berth invite"))
	defer hosts[1].play()()
	first.run("berth token create kept --role reader; berth backup early; berth tokens revoke kept; berth tls replace-ca")

	first.berth.Stop()
	first.run("berth restore early --force --data " + first.data())
	first.up("berth up -f berth.yaml")
	hosts[2].awaitServers(hosts...)
	hosts[2].await("berth tokens", "^kept")
	node.await("berth claim after --port x,range=tools --wait", "after")
	first.await("berth servers -o json | grep -c '\"ca\": 2'", "^3$")
}

func TestAServerWhoseStoreIsLostFetchesItAgain(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(3, "")
	first := hosts[0]
	first.run("berth token create kept --role reader")
	first.berth.Kill()
	must(t, os.RemoveAll(first.data()+"/etcd"))
	first.up("berth up -f berth.yaml --cluster")
	first.awaitServers(hosts...)
	first.await("berth tokens", "^kept")
}

func TestNodesComeBackToABackupOfTheOnlyServer(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first, node := s.host(1), s.host(2)
	first.launch("berth server --data data --cluster")
	first.berth.Await("msg=ready")
	first.run("berth apply -f berth.yaml")
	node.up("berth up -f games.yaml --join " + first.invite("berth invite"))
	defer node.play()()
	first.run("berth backup all")
	first.berth.Kill()
	first.run("berth restore all --data new")
	first.launch("berth server --data new --cluster")
	node.await("berth claim after --port x,range=tools --wait", "after")
}

func TestTheFirstHostComesBackFromABackupAlone(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	first := s.grow(1, "")[0]
	first.run("berth backup all")
	first.berth.Kill()
	must(t, os.RemoveAll(first.data()))
	first.run(`rm -rf "$BERTH_RUN_DIR"/*; ` + lab.Peer(t, "nft") + " flush ruleset; berth restore all --data " + first.data())
	first.launch("berth up -f berth.yaml --cluster --keep-going")
	first.await("berth firewall show", "tools")
	first.await("berth nodes recover edge-1", "")
	first.games()
}

func TestCommandsGoToTheOthersWhileAHostsServerIsDown(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	hosts := s.grow(3, "")
	hosts[2].berth.Stop()
	squatter := hosts[2].Listen("tcp", "10.0.0.23:4784")
	hosts[2].up("berth up")
	hosts[2].await("berth claim db --port x,range=tools --wait", "db")
	must(t, squatter.Close())
	hosts[2].await("berth invite", "berth_invite_")
}
