//go:build e2e && linux

package nomad_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// startSecured runs a server that wants a client certificate and a token, and
// leaves the means to reach it in the host's environment.
func startSecured(t testing.TB, region string) *cluster {
	c := newCluster(t)
	c.run(t, "sh", "-ec", `cd "$0"; nomad tls ca create; nomad tls cert create -server -region $1 -additional-ipaddress 10.1.0.9; nomad tls cert create -cli -region $1`, c.dir, region)
	c.nomadServer = c.startNomad(t, c.servers, 9, serverConfig+c.securedConfig(region, region+"-server-nomad"))
	c.servers.Env = append(c.servers.Env, "NOMAD_ADDR=https://10.1.0.9:4646", "NOMAD_REGION="+region,
		"NOMAD_CACERT="+c.pem("nomad-agent-ca"), "NOMAD_CLIENT_CERT="+c.pem(region+"-cli-nomad"), "NOMAD_CLIENT_KEY="+c.pem(region+"-cli-nomad-key"))
	lab.Eventually(t, "Nomad's first token", func() error {
		secret, err := c.servers.Output(c.nomad, "acl", "bootstrap", "-t", "{{.SecretID}}")
		c.nomadToken = strings.TrimSpace(secret)
		return err
	})
	c.servers.Env = append(c.servers.Env, "NOMAD_TOKEN="+c.nomadToken)
	return c
}

func (c *cluster) pem(name string) string { return filepath.Join(c.dir, name+".pem") }

func (c *cluster) securedConfig(region, certificate string) string {
	return fmt.Sprintf(`
region = %q
acl { enabled = true }
tls {
  http                = true
  rpc                 = true
  verify_https_client = true
  ca_file             = %q
  cert_file           = %q
  key_file            = %q
}`, region, c.pem("nomad-agent-ca"), c.pem(certificate), c.pem(certificate+"-key"))
}

// securedAPI returns a client with the first token, for a server of the region "global" or a proxy of it.
func (c *cluster) securedAPI(t testing.TB, address string) *nomadapi.Client {
	transport := c.servers.Transport()
	transport.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12}
	web := &http.Client{Transport: transport}
	must(t, nomadapi.ConfigureTLS(web, &nomadapi.TLSConfig{CACert: c.pem("nomad-agent-ca"), ClientCert: c.pem("global-cli-nomad"), ClientKey: c.pem("global-cli-nomad-key")}))
	client, err := nomadapi.NewClient(&nomadapi.Config{Address: address, SecretID: c.nomadToken, HttpClient: web})
	must(t, err)
	return client
}

// nomadTokenFor returns a token with a new policy, as a setting of the environment.
func (c *cluster) nomadTokenFor(t *testing.T, name, policy string) string {
	c.run(t, c.nomad, "acl", "policy", "apply", name, c.write(t, name+".policy", policy))
	return "NOMAD_TOKEN=" + strings.TrimSpace(c.run(t, c.nomad, "acl", "token", "create", "-policy", name, "-t", "{{.SecretID}}"))
}

func (c *cluster) syncWith(t *testing.T, name, policy string) *lab.Process {
	cmd := c.servers.Command(c.berth, "nomad", "sync", "--poll", "1h")
	cmd.Env = append(cmd.Env, c.nomadTokenFor(t, name, policy))
	return c.servers.StartCmd(cmd)
}

func TestTLSTokensNamespacesAndRegions(t *testing.T) {
	c := startSecured(t, "east")
	c.startBerth(t)
	syncPolicy := recipeBlocks(t, "hcl")[0]
	c.run(t, c.nomad, "namespace", "apply", "games")
	c.servers.Env = append(c.servers.Env, "NOMAD_NAMESPACE=games", "NOMAD_TLS_SERVER_NAME=server.east.nomad")
	first := c.syncWith(t, "first", syncPolicy)
	first.Await("in step with Nomad")
	for setting, want := range map[string]string{"NOMAD_TOKEN=": "check NOMAD_TOKEN", "NOMAD_REGION=west": "No path to region", "NOMAD_CACERT=": "certificate"} {
		cmd := c.servers.Command(c.berth, c.job(t, "count-dash", "nomad", "run")...)
		cmd.Env = append(cmd.Env, setting)
		_, err := c.servers.OutputCmd(cmd)
		must(t, contains(fmt.Sprint(err), want))
	}
	_, err := c.servers.Output(c.berth, c.job(t, "count-dash", "nomad", "run", "--check-index", "0")...)
	must(t, contains(fmt.Sprint(err), `group "dashboard": 1 not placed`)) // there is no client
	_, err = c.servers.Output(c.berth, c.job(t, "count-dash", "nomad", "run", "--check-index", "0")...)
	must(t, contains(fmt.Sprint(err), "job already exists"))
	c.run(t, c.berth, c.job(t, "count-dash", "nomad", "run", "--detach")...)
	must(t, contains(c.run(t, c.nomad, "job", "inspect", "-namespace", "games", "count-dash"), `"Value": 21111`))

	lab.Eventually(t, "sync to see the job", func() error {
		if held := c.run(t, c.berth, "reservations", "-o", "json"); strings.Contains(held, `"soon"`) {
			return errors.New(held)
		}
		return nil
	})
	first.Stop()

	// A token that cannot see the job must not take it for purged.
	blind := c.syncWith(t, "blind", strings.Replace(syncPolicy, "*", "default", 1))
	blind.Await("stays reserved")
	blind.Stop()
	must(t, count[api.Reservation](c, "reservations", 2)())

	// With polls an hour apart, only an event can tell of the purge.
	sync := c.syncWith(t, "sync", syncPolicy)
	sync.Await("in step with Nomad")
	c.run(t, c.nomad, "job", "stop", "-detach", "-purge", "count-dash")
	lab.Eventually(t, "the reservations to go", count[api.Reservation](c, "reservations", 0))
	if log := sync.Output(); strings.Contains(log, "WARN") {
		t.Errorf("sync says:\n%s", log)
	}
}
