"""Throw-away authorities and certificates, as the settings that name their files."""

import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir()
        self._folder, self._authority, self._issued = folder, trustme.CA(), 0
        self.file = str(folder / "ca.pem")
        self._authority.cert_pem.write_to_path(self.file)

    @property
    def trusted(self):
        """The environment of a worker or a console that trusts this authority."""
        return {"STEPGATE_TLS_CA": self.file}

    def issue(self, *names, **options):
        """The environment of a process that has a certificate for these names."""
        self._issued += 1
        leaf = self._authority.issue_cert(*names, **options)
        certificate, key = (self._folder / f"{self._issued}.{kind}" for kind in ("crt", "key"))
        leaf.cert_chain_pems[0].write_to_path(certificate)
        leaf.private_key_pem.write_to_path(key)
        return {"STEPGATE_TLS_CERT": str(certificate), "STEPGATE_TLS_KEY": str(key)}
