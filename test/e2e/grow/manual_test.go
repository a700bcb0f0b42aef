//go:build e2e && linux

package grow_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/test/history"
)

// clientOf returns a client in the office, which trusts the CA that the first host has now.
func (s *site) clientOf(cfg client.Config, hosts ...*host) *client.Client {
	transport := s.office.Transport()
	var err error
	transport.TLSClientConfig, err = pki.ClientConfig(hosts[0].data()+"/cluster/ca.pem", "", "", nil)
	must(s.t, err)
	transport.MaxIdleConnsPerHost = 64
	for _, h := range hosts {
		cfg.Servers = append(cfg.Servers, "https://"+h.address+":4782")
	}
	cfg.Transport = transport
	berth, err := client.New(cfg)
	must(s.t, err)
	return berth
}

// record makes random claims at every server. Progress waits until more are granted, and check judges all.
func (s *site) record(hosts []*host) (progress func(when string), check func()) {
	t, token := s.t, strings.TrimSpace(hosts[0].run("berth token create history --role admin"))
	patient := s.clientOf(client.Config{Token: token, RetryFor: lab.Patience}, hosts...)
	h, err := history.Start(t.Context(), patient)
	must(t, err)
	var servers []*client.Client
	for _, host := range hosts {
		servers = append(servers, s.clientOf(client.Config{Token: token, RetryFor: -1, Timeout: time.Second}, host))
	}
	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	t.Cleanup(clients.Wait)
	for id := range 6 {
		clients.Go(func() { h.Drive(ctx, id, 20000, 40*time.Millisecond, servers) })
	}
	return func(when string) {
			goal := h.Tally().Granted + 10
			lab.Eventually(t, "claims to be granted "+when, func() error {
				if tally := h.Tally(); tally.Granted < goal {
					return fmt.Errorf("%+v", tally)
				}
				return nil
			})
		}, func() {
			stop()
			clients.Wait()
			must(t, h.Finish(t.Context(), patient))
			must(t, h.Check())
			t.Logf("%+v", h.Tally())
		}
}

func TestTheManualsThreeHostsOutlastEveryFault(t *testing.T) {
	s := newSite(t)
	begin, invite, join := s.steps()
	hosts := []*host{s.host(1), s.host(2), s.host(3)}
	first, leave := hosts[0], map[*host]func(){}
	s.besiege(hosts...)

	first.up("berth up -f berth.yaml")
	leave[first] = first.play()
	first.run("berth claim by-hand --port db,host=7160")
	first.run(begin)
	for i, h := range hosts[1:] {
		h.up(strings.Replace(join, "LINE", first.invite(invite), 1))
		leave[h] = h.play()
		first.awaitServers(hosts[:i+2]...)
		if i == 0 {
			first.await("berth servers", "two servers are no safer than one")
		}
	}
	hosts[2].await("berth claims", `^by-hand +edge-1`)
	hosts[2].await("berth services | grep -c '^arena  *game'", "^6$")
	progress, check := s.record(hosts)

	for _, h := range hosts {
		leave[h]()
		held := h.games()
		h.crash()
		progress("without " + h.Name)
		h.up("berth up -f " + map[bool]string{true: "berth.yaml", false: "games.yaml"}[h == first])
		h.awaitServers(hosts...)
		leave[h] = h.playOn(h.sameGames(held))
	}

	mend := first.awaitServers(hosts...).separate()
	progress("without the leader")
	mend()
	menders := []func(){hosts[0].separate(), hosts[1].separate()}
	hosts[2].await("berth servers", "no leader")
	for _, mend := range menders {
		mend()
	}
	progress("after every host was alone")

	lost := first
	leave[lost]()
	held := lost.games()
	lost.berth.Kill()
	must(t, os.RemoveAll(lost.data()))
	lost.run(`rm -rf "$BERTH_RUN_DIR"/*; ` + lab.Peer(t, "nft") + " flush ruleset")
	lost.up(strings.Replace(join, "LINE", hosts[1].invite("berth invite --as server --node "+lost.Name), 1))
	lost.awaitServers(hosts...)
	leave[lost] = lost.playOn(lost.sameGames(held))

	before := first.run("cat " + first.data() + "/cluster/ca.pem")
	first.run(s.examples["berth tls replace-ca"])
	for _, h := range hosts {
		if strings.Contains(h.run("cat "+h.data()+"/cluster/ca.pem"), before) {
			t.Errorf("%s still trusts the old CA", h.Name)
		}
	}
	progress("by callers who have only the old CA")

	s.install()
	for _, h := range hosts {
		h.run("berth reload --upgrade")
		h.awaitServers(hosts...)
	}
	progress("after the upgrade")
	check()
	for _, h := range hosts {
		leave[h]()
	}
}
