package compat_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// scripts/record-format1 chose these secrets.
const (
	adminSecret = "the-admin-secret-of-the-format-1-data"
	arenaSecret = "the-arena-secret-of-the-format-1-data"
	nodeSecret  = "the-node-secret-of-the-format-1-data"
)

// release is what one release stored.
type release struct {
	commit string
	lists  []string // those that it recorded
}

func (r release) file(name string) string { return filepath.Join("testdata/format1", r.commit, name) }

func TestFormat1OpensWhole(t *testing.T) {
	t.Setenv("BERTH_RUN_DIR", t.TempDir())
	first := []string{"ranges", "nodes", "claims", "reservations", "tokens"}
	for _, r := range []release{{"948aab1", first}, {"1598ef8", append(first, "grants", "bans")}} {
		t.Run(r.commit+"/store", r.storeOpens)
		t.Run(r.commit+"/backup", r.backupRestores)
		t.Run(r.commit+"/agent", r.agentStateOpens)
	}
}

func (r release) storeOpens(t *testing.T) {
	data, err := store.Open(t.Context(), store.Embedded{Dir: extract(t, r.file("store.tar.gz"))})
	must(t, err)
	t.Cleanup(data.Close)
	r.expectWhole(t, data)
}

func (r release) backupRestores(t *testing.T) {
	backup, err := store.ReadBackup(bytes.NewReader(read(t, r.file("berth.backup"))))
	must(t, err)
	data := servertest.OpenStore(t)
	must(t, data.Restore(t.Context(), backup, false, func(int) {}))
	r.expectWhole(t, data)
}

// An agent tells an empty server all that it holds, which shows what it has read.
func (r release) agentStateOpens(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "agent-state.jsonl"), read(t, r.file("agent-state.jsonl")), 0o600))
	s := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret})
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- agent.Run(ctx, agent.Config{Client: s.Client, Node: "n1", DataDir: dir}) }()
	defer func() {
		stop()
		must(t, <-ended)
	}()

	var node api.Node
	lab.Eventually(t, "the agent to report and join", func() (err error) {
		if node, err = s.Client.Node(t.Context(), "n1"); err == nil && !node.Status.Agent {
			err = fmt.Errorf("the node is %+v", node)
		}
		return err
	})
	var kept []string
	for _, k := range node.Status.KeptRanges {
		kept = append(kept, fmt.Sprint(k.Name, "=", k.Ports))
	}
	if want := []string{"game=17000-17099,17200", "nomad=22000-22009", "sidecar=21000-21009", "tools=17100-17109"}; !slices.Equal(kept, want) {
		t.Errorf("the agent guards the ranges %v, want %v", kept, want)
	}
	// A fixed port is listed with its range only if the server has that range.
	var ranges struct{ Items []api.Range }
	must(t, json.Unmarshal(read(t, r.file("ranges.json")), &ranges))
	_, err := s.Client.Apply(t.Context(), api.Apply{Ranges: ranges.Items})
	must(t, err)
	r.expectList(t, s, "nodes", func(n object) bool {
		status, _ := n["status"].(object)
		delete(status, "agentIdentity") // this is another process
		return n["name"] == "n1"
	})
	r.expectList(t, s, "claims", func(c object) bool { return c["node"] == "n1" })
}

func (r release) expectWhole(t *testing.T, data *store.Store) {
	s := servertest.StartWith(t, servertest.Options{Store: data, AdminSecret: adminSecret})
	for _, list := range r.lists {
		r.expectList(t, s, list, func(object) bool { return true })
	}
	t.Run("service policies", func(t *testing.T) { expectPolicies(t, s) })
	t.Run("tokens and their limits", func(t *testing.T) { expectTokens(t, s) })
	t.Run("the mesh CA", func(t *testing.T) { r.expectMeshCA(t, s) })
	t.Run("held and cooling numbers", func(t *testing.T) { expectNumbersKept(t, s) })
}

// object is a JSON object.
type object = map[string]any

// expectList compares a listing with the chosen items of the release's own.
func (r release) expectList(t *testing.T, s *servertest.Server, list string, chosen func(object) bool) {
	t.Helper()
	var released, now struct{ Items []object }
	must(t, json.Unmarshal(read(t, r.file(list+".json")), &released))
	must(t, getJSON(s.URL+"/v1/"+list, adminSecret, &now))
	want := slices.DeleteFunc(released.Items, func(item object) bool { return !chosen(item) })
	if len(want) == 0 || len(now.Items) != len(want) {
		t.Fatalf("the %s are %v, want %v", list, now.Items, want)
	}
	for i, item := range want {
		for _, loss := range losses(fmt.Sprint(list, "/", item["name"]), item, now.Items[i]) {
			t.Error(loss)
		}
	}
}

// losses lists where a JSON value departs from the release's. Objects may have gained fields.
func losses(path string, was, is any) (found []string) {
	switch was := was.(type) {
	case object:
		is, _ := is.(object)
		for name, value := range was {
			if name != "lastHeard" { // it is not stored
				found = append(found, losses(path+"."+name, value, is[name])...)
			}
		}
		return found
	case []any:
		if is, ok := is.([]any); ok && len(is) == len(was) {
			for i := range was {
				found = append(found, losses(fmt.Sprintf("%s[%d]", path, i), was[i], is[i])...)
			}
			return found
		}
	}
	if !reflect.DeepEqual(was, is) {
		found = append(found, fmt.Sprintf("%s is %v, and the release said %v", path, is, was))
	}
	return found
}

func expectPolicies(t *testing.T, s *servertest.Server) {
	var policies []api.ServicePolicy
	enough := errors.New("the snapshot is enough")
	err := s.Client.Watch(t.Context(), client.WatchOptions{}, func(e api.Event) error {
		policies = e.Services
		return enough
	})
	if want := []api.ServicePolicy{{Name: "counting", AllowFrom: []string{"dashboard"}}}; !errors.Is(err, enough) || !reflect.DeepEqual(policies, want) {
		t.Errorf("got %+v, %v; want %+v", policies, err, want)
	}
}

func expectTokens(t *testing.T, s *servertest.Server) {
	for _, c := range []struct {
		secret, claim string
		want          api.Code
	}{
		{arenaSecret, "forwarded", ""},
		{arenaSecret, "twin", api.CodeForbidden},
		{nodeSecret, "twin", ""},
		{nodeSecret, "meshed", api.CodeForbidden},
		{nodeSecret + "-mistyped", "twin", api.CodeUnauthenticated},
	} {
		if _, err := s.ClientFor(t, c.secret).Claim(t.Context(), c.claim); api.CodeOf(err) != c.want || (err == nil) != (c.want == "") {
			t.Errorf("reading claim %s with %s gave %v, want %q", c.claim, c.secret, err, c.want)
		}
	}
}

// expectMeshCA checks that a sidecar which has the release's bundle trusts a new certificate.
func (r release) expectMeshCA(t *testing.T, s *servertest.Server) {
	var released api.Identity
	must(t, json.Unmarshal(read(t, r.file("identity.json")), &released))
	_, key, err := ed25519.GenerateKey(rand.Reader)
	must(t, err)
	request, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	must(t, err)
	csr := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: request})
	issued, err := s.ClientFor(t, arenaSecret).IssueIdentity(t.Context(), api.IdentityRequest{Service: "arena", CSR: string(csr)})
	must(t, err)
	if issued.ID != released.ID || issued.Bundle != released.Bundle {
		t.Errorf("got %+v, and the release gave %+v", issued, released)
	}
	must(t, certificate(t, issued.Chain).CheckSignatureFrom(certificate(t, released.Bundle)))
}

func certificate(t *testing.T, text string) *x509.Certificate {
	t.Helper()
	block, _ := pem.Decode([]byte(text))
	if block == nil {
		t.Fatalf("%q is not PEM", text)
	}
	parsed, err := x509.ParseCertificate(block.Bytes)
	must(t, err)
	return parsed
}

func expectNumbersKept(t *testing.T, s *servertest.Server) {
	// The node takes claims once an admin and its agent have vouched for the data.
	_, err := s.Client.RecoverNode(t.Context(), "n1", false)
	must(t, err)
	s.Heartbeat(t, "n1", api.Heartbeat{Position: s.Position(t)})
	for _, c := range []struct {
		name, inRange, why string
		want               api.HostPort
	}{
		{"a", "game", "claims hold 17000-17010", 17011},
		{"b", "sidecar", "21000 is reserved", 21001},
		{"c", "tools", "17100 is cooling down", 17101},
		{"ended", "tools", "that name released it", 17100},
	} {
		got, err := s.Client.PutClaim(t.Context(), api.Claim{Name: c.name, Node: "n1", Ports: []api.Port{{Name: "debug", Range: c.inRange}}})
		must(t, err)
		if got.Ports[0].HostPort != c.want {
			t.Errorf("claim %s got %d, want %d, since %s", c.name, got.Ports[0].HostPort, c.want, c.why)
		}
	}
}

// extract unpacks an archive into a new directory.
func extract(t *testing.T, archive string) string {
	dir := t.TempDir()
	unzipped, err := gzip.NewReader(bytes.NewReader(read(t, archive)))
	must(t, err)
	for entries := tar.NewReader(unzipped); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return dir
		}
		must(t, err)
		path := filepath.Join(dir, header.Name)
		if header.FileInfo().IsDir() {
			must(t, os.Mkdir(path, 0o700))
			continue
		}
		file, err := os.Create(path)
		must(t, err)
		_, err = io.Copy(file, entries)
		must(t, errors.Join(err, file.Close()))
	}
}
