//go:build e2e && linux

package bench_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/testkit/lab"
)

// freeSeat is an address of its own on loopback, so that all its ports are free.
func freeSeat(i int) string {
	return fmt.Sprintf("127.%d.%d.%d", 1+os.Getpid()%250, time.Now().UnixMicro()%250, 1+i)
}

// trio is three members, the leader first.
type trio struct {
	members []*lab.Process
	urls    []string
	trust   *tls.Config
}

// threeServers joins them by invites, and returns a client with a limited token.
func threeServers(b *testing.B, nodes int) (trio, server) {
	const secret = "the-admin-secret"
	var t trio
	program, dir, local := lab.Build(b, "./cmd/berth"), b.TempDir(), lab.FreeAddress(b).String()
	tokenFile := filepath.Join(dir, "admin.token")
	must(b, os.WriteFile(tokenFile, []byte(secret), 0o600))
	for i := range 3 {
		address, args := freeSeat(i), []string{"--cluster", "--listen", local}
		if i > 0 {
			line, err := exec.Command(program, "invite", "--as", "server", "--server", local, "--token-file", tokenFile).Output()
			must(b, err)
			args = []string{"--join", string(line), "--listen", "127.0.0.1:0"}
		}
		p := lab.Start(b, exec.Command(program, append([]string{"server", "--name", fmt.Sprint("s", i), "--data", filepath.Join(dir, fmt.Sprint(i)),
			"--cluster-address", address, "--token-file", tokenFile, "--xds-listen", "off", "--dns-listen", "off"}, args...)...))
		p.Await("msg=ready")
		t.members, t.urls = append(t.members, p), append(t.urls, "https://"+address+":4782")
	}
	trust, err := pki.ClientConfig(filepath.Join(dir, "0", "cluster", "ca.pem"), "", "", nil)
	must(b, err)
	s := server{nodes: nodes}
	s.Client, err = client.New(client.Config{Servers: t.urls, Token: secret, TLS: trust})
	must(b, err)
	token, err := s.prepare(b).CreateToken(b.Context(), api.Token{Name: "arena", Role: api.RoleWorkload, Ranges: []string{"game", "tools"}})
	must(b, err)
	if all, err := s.RunningServers(b.Context()); err != nil || all[0].Member.Role != api.Leader {
		b.Fatalf("the first does not lead: %+v, %v", all, err)
	}
	s.Client, err = client.New(client.Config{Servers: t.urls, Token: token.Secret, TLS: trust})
	must(b, err)
	return t, s
}

// threeEtcds has etcd's default timing, TLS for clients, and mutual TLS between the members.
func threeEtcds(b *testing.B) (t trio) {
	dir := b.TempDir()
	must(b, exec.Command(lab.Build(b, "./cmd/berth"), "tls", "init", "--dir", dir, "--host", "127.0.0.1").Run())
	ca, cert, key := filepath.Join(dir, "ca.pem"), filepath.Join(dir, "server.pem"), filepath.Join(dir, "server-key.pem")
	free := func() string { return "https://" + lab.FreeAddress(b).String() }
	peers := []string{"m0=" + free(), "m1=" + free(), "m2=" + free()}
	for _, member := range peers {
		name, peer, _ := strings.Cut(member, "=")
		url := free()
		t.urls = append(t.urls, url)
		t.members = append(t.members, lab.Start(b, exec.Command(lab.Build(b, "./test/peers/etcd"), "--name", name, "--data-dir", b.TempDir(), "--log-level", "error",
			"--listen-client-urls", url, "--advertise-client-urls", url, "--listen-client-http-urls", free(), "--cert-file", cert, "--key-file", key,
			"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer, "--initial-cluster", strings.Join(peers, ","),
			"--peer-cert-file", cert, "--peer-key-file", key, "--peer-trusted-ca-file", ca, "--peer-client-cert-auth")))
	}
	var err error
	t.trust, err = pki.ClientConfig(ca, "", "", nil)
	must(b, err)
	all := connectEtcd(b, clientv3.Config{Endpoints: t.urls, TLS: t.trust})
	lab.Eventually(b, "etcd's leader", func() error {
		for i, url := range t.urls {
			if status, err := all.Status(b.Context(), url); err == nil && status.Leader == status.Header.MemberId {
				t.urls[0], t.urls[i], t.members[0], t.members[i] = t.urls[i], t.urls[0], t.members[i], t.members[0]
				return nil
			}
		}
		return errors.New("there is none")
	})
	return t
}

func (t trio) kill() {
	for _, p := range t.members {
		p.Kill()
	}
}

// BenchmarkTargetThreeMembers is BenchmarkTargetDurableClaims on three members each, at their
// leaders, with TLS. Only Berth checks a token. The target is a ratio of at least 0.75.
func BenchmarkTargetThreeMembers(b *testing.B) {
	for b.Loop() {
		_, berth := threeServers(b, 1000)
		etcd := threeEtcds(b)
		compare(b, berth, connectEtcd(b, clientv3.Config{Endpoints: etcd.urls[:1], TLS: etcd.trust}))
	}
}

// BenchmarkTargetLeaderKilled times one claim that begins as the leader is killed, through a client
// of all three servers, against the time until a bare etcd's survivor names a new leader. Each is
// the median of five clusters. The target is a ratio of at most 3.
func BenchmarkTargetLeaderKilled(b *testing.B) {
	for b.Loop() {
		var claims, elections []time.Duration
		for range 5 {
			servers, berth := threeServers(b, 1)
			must(b, berth.claims("before-")(b.Context(), 0))
			servers.members[0].Kill()
			began := time.Now()
			must(b, berth.claims("after-")(b.Context(), 0))
			claims = append(claims, time.Since(began))
			servers.kill()

			etcd := threeEtcds(b)
			survivor := connectEtcd(b, clientv3.Config{Endpoints: etcd.urls[1:2], TLS: etcd.trust})
			leader := func(ctx context.Context) uint64 {
				status, err := survivor.Status(ctx, etcd.urls[1])
				must(b, err)
				return status.Leader
			}
			old := leader(b.Context())
			etcd.members[0].Kill()
			for began = time.Now(); slices.Contains([]uint64{0, old}, leader(b.Context())); {
				time.Sleep(5 * time.Millisecond)
			}
			elections = append(elections, time.Since(began))
			etcd.kill()
		}
		slices.Sort(claims)
		slices.Sort(elections)
		b.ReportMetric(claims[2].Seconds(), "s-to-claim")
		b.ReportMetric(elections[2].Seconds(), "s-to-elect")
		b.ReportMetric(float64(claims[2])/float64(elections[2]), "x-election")
	}
}
