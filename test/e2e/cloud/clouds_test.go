//go:build e2e && linux

// Package cloud_test runs berth-cloud, with the real SDKs, against moto and a stand-in for Google.
package cloud_test

import (
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/internal/testkit/cloudtest"
	"github.com/berth/berth/internal/testkit/lab"
)

// cloud is what the tests do to either, behind berth-cloud's back.
type cloud interface {
	SetFaults(cloudtest.Faults)
	Calls() cloudtest.Calls
	// args are those of berth-cloud.
	args() []string
	// rules returns a line such as "tcp 7000-7099 10.1.0.0/24 berth:prod range game" for each protocol, span and source.
	rules() []string
	// open adds somebody else's rule, which lets a source reach every port.
	open(source string)
	// spoil removes the rule of a source and widens another.
	spoil(source string)
	// call makes one write that is like a grant's.
	call(round int)
}

func clouds() map[string]func(testing.TB, *lab.Host) cloud {
	return map[string]func(testing.TB, *lab.Host) cloud{"aws": startAWS, "gcp": startGoogle}
}

// isolatedHost has no route out. Its programs have none of this machine's credentials, and ask no metadata service.
func isolatedHost(t testing.TB) *lab.Host {
	h := lab.NewHost(t, "node")
	for _, pair := range os.Environ() {
		if key, _, _ := strings.Cut(pair, "="); regexp.MustCompile(`^(AWS|GOOGLE|GCE|CLOUDSDK)_`).MatchString(key) {
			h.Env = append(h.Env, key+"=")
		}
	}
	h.Env = append(h.Env, "HOME="+t.TempDir(), "AWS_EC2_METADATA_DISABLED=true", "GCE_METADATA_HOST=127.0.0.1:9", "AWS_ACCESS_KEY_ID=testing", "AWS_SECRET_ACCESS_KEY=testing")
	return h
}

func serve(t testing.TB, h *lab.Host, handler http.Handler) (url string) {
	listener, server := h.Listen("tcp", "127.0.0.1:0"), &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return "http://" + listener.Addr().String()
}

func post(client *http.Client, url, authorization, contentType, body string) ([]byte, error) {
	request, err := http.NewRequest(http.MethodPost, url, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Authorization": {authorization}, "Content-Type": {contentType}}
	reply, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer func() { _ = reply.Body.Close() }()
	text, err := io.ReadAll(reply.Body)
	if reply.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", reply.Status, text)
	}
	return text, err
}

type aws struct {
	*cloudtest.AWSFront
	t     testing.TB
	group string
}

func startAWS(t testing.TB, h *lab.Host) cloud {
	h.Start(lab.PeerFile(t, "moto/bin/moto_server"), "--host", "127.0.0.1", "--port", "5000").Await("Running on")
	a := &aws{AWSFront: &cloudtest.AWSFront{Moto: "http://127.0.0.1:5000/", Client: &http.Client{Transport: h.Transport()}}, t: t}
	h.Env = append(h.Env, "AWS_ENDPOINT_URL="+serve(t, h, a.AWSFront), "AWS_REGION=us-east-1")
	a.group = regexp.MustCompile(`sg-\w+`).FindString(string(a.ec2("CreateSecurityGroup", "GroupName", "nodes", "GroupDescription", "nodes")))
	return a
}

func (a *aws) ec2(action string, pairs ...string) []byte {
	a.t.Helper()
	form := url.Values{"Action": {action}, "Version": {"2016-11-15"}}
	for i := 0; i < len(pairs); i += 2 {
		form.Set(pairs[i], pairs[i+1])
	}
	const signature = "AWS4-HMAC-SHA256 Credential=testing/20000101/us-east-1/ec2/aws4_request, SignedHeaders=host, Signature=0"
	body, err := post(a.Client, a.Moto, signature, "application/x-www-form-urlencoded", form.Encode())
	must(a.t, err)
	return body
}

func (a *aws) args() []string { return []string{"aws", "--security-group", a.group} }

func (a *aws) rules() (lines []string) {
	var reply struct {
		Rules []struct {
			Egress      bool   `xml:"isEgress"`
			Protocol    string `xml:"ipProtocol"`
			From        string `xml:"fromPort"`
			To          string `xml:"toPort"`
			IPv4        string `xml:"cidrIpv4"`
			IPv6        string `xml:"cidrIpv6"`
			Description string `xml:"description"`
		} `xml:"securityGroupRuleSet>item"`
	}
	must(a.t, xml.Unmarshal(a.ec2("DescribeSecurityGroupRules", "Filter.1.Name", "group-id", "Filter.1.Value.1", a.group), &reply))
	for _, r := range reply.Rules {
		if !r.Egress {
			lines = append(lines, fmt.Sprintf("%s %s %s %s", r.Protocol, strings.TrimSuffix(r.From+"-"+r.To, "-"+r.From), r.IPv4+r.IPv6, r.Description))
		}
	}
	return lines
}

func (a *aws) change(action, first, last, source, description string) {
	const p = "IpPermissions.1."
	a.ec2(action+"SecurityGroupIngress", "GroupId", a.group, p+"IpProtocol", "tcp", p+"FromPort", first, p+"ToPort", last, p+"IpRanges.1.CidrIp", source, p+"IpRanges.1.Description", description)
}

func (a *aws) open(source string) { a.change("Authorize", "0", "65535", source, "theirs") }

func (a *aws) spoil(source string) {
	a.change("Revoke", "7100", "7199", source, "berth:prod range tools")
	a.change("Authorize", "7100", "7199", "0.0.0.0/0", "berth:prod range tools")
}

func (a *aws) call(round int) {
	a.change("Authorize", "9", "9", fmt.Sprintf("192.0.2.%d/32", round), "theirs")
}

type google struct {
	*cloudtest.Google
	t      testing.TB
	url    string
	client *http.Client
}

func startGoogle(t testing.TB, h *lab.Host) cloud {
	g := &google{Google: cloudtest.NewGoogle(100), t: t, client: &http.Client{Transport: h.Transport()}}
	g.url = serve(t, h, g.Google)
	credentials, err := cloudtest.GoogleCredentials(g.url)
	must(t, err)
	file := filepath.Join(t.TempDir(), "google.json")
	must(t, os.WriteFile(file, credentials, 0o600))
	h.Env = append(h.Env, "GOOGLE_APPLICATION_CREDENTIALS="+file)
	return g
}

func (g *google) args() []string {
	return []string{"gcp", "--project", "games", "--network", "default", "--target-tag", "node", "--endpoint", g.url + "/compute/v1/"}
}

func (g *google) rules() (lines []string) {
	for _, r := range g.Rules() {
		for _, allowed := range r.Allowed {
			for _, span := range allowed.Ports {
				for _, source := range r.SourceRanges {
					if !r.Disabled {
						lines = append(lines, fmt.Sprintf("%s %s %s %s%s", allowed.IPProtocol, span, source, r.Description, strings.Join(r.SourceTags, "")))
					}
				}
			}
		}
	}
	return lines
}

func (g *google) insert(name, ports, source string) {
	rule := fmt.Sprintf(`{"name": %q, "description": "theirs", "allowed": [{"IPProtocol": "tcp", "ports": [%q]}], "sourceRanges": [%q]}`, name, ports, source)
	_, err := post(g.client, g.url+"/compute/v1/projects/games/global/firewalls", "Bearer testing", "application/json", rule)
	must(g.t, err)
}

func (g *google) open(source string) {
	g.Change(func(rules map[string]cloudtest.GoogleRule) {
		rules["theirs"] = cloudtest.GoogleRule{
			Name: "theirs", Description: "theirs", Network: "global/networks/default", SourceRanges: []string{source},
			Allowed: []cloudtest.GooglePorts{{IPProtocol: "tcp", Ports: []string{"0-65535"}}},
		}
	})
}

func (g *google) spoil(string) {
	g.Change(func(rules map[string]cloudtest.GoogleRule) {
		delete(rules, "berth-prod--game-ipv6")
		tools, game := rules["berth-prod--tools-ipv4"], rules["berth-prod--game-ipv4"]
		tools.SourceRanges, game.SourceTags = []string{"0.0.0.0/0"}, []string{"intruder"}
		rules[tools.Name], rules[game.Name] = tools, game
	})
}

func (g *google) call(round int) { g.insert(fmt.Sprint("call-", round), "9", "192.0.2.1/32") }
